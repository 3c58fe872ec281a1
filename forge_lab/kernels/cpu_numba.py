"""The CPU's inference kernels, in fp32. cpu.py checks their inputs, and numba caches the compiled code.

A row's sums are added in the same order whatever rows come with it, so a batch or a guess changes none of its bits.
"""

import numpy as np
from numba import njit, prange

from forge_lab.kernels.vectors_numba import (
    LANES,
    contiguous,
    fma,
    load,
    masked_dots,
    prefetch,
    splat,
    store,
    totals,
)

ROWS = 3 if LANES == 8 else 4  # of a tile, which has four columns. AVX2 has only 16 registers for its sums
PACKED_ROWS = 1 if LANES == 8 else 2
BLOCK_BYTES = 2**18  # of the input's rows, which stay in the L2 cache while the weights pass
BAND = 256  # rows of the weights, which stay in the L3 cache while those blocks pass
ZERO, ONE = np.float32(0), np.float32(1)
# Sums may be reordered, which vectorises them. NaN and infinity keep their meaning.
_OPTIONS = {"fastmath": {"reassoc", "contract"}, "error_model": "numpy", "cache": True}
_inline = njit(forceinline=True, **_OPTIONS)
_1, _2, _4 = "float32[::1]", "float32[:, :]", "float32[:, :, :, :]"


@_inline
def _exp(x):
    """Return e**x to fp32's precision, for x from -87 to 88. Unlike the C library's, it is vectorised."""
    x = np.float32(-87) if x < -87 else np.float32(88) if x > 88 else x
    power = np.floor(x * np.float32(1.4426950409) + np.float32(0.5))
    rest, series = np.float32(x - np.float64(power) * 0.6931471805599453), ONE
    for n in range(7, 0, -1):
        series = ONE + series * rest * np.float32(1 / n)
    return series * np.int32((np.int32(power if power == power else 0) + 127) << 23).view(np.float32)


@_inline
def _fma4(x, vectors, sums):
    a, b, c, d = vectors
    return fma(x, a, sums[0]), fma(x, b, sums[1]), fma(x, c, sums[2]), fma(x, d, sums[3])


@_inline
def _four(first, last):
    return first, min(first + 1, last), min(first + 2, last), min(first + 3, last)


@_inline
def _tile(x, weight, out, row, count, column):
    """Compute four columns of `count` rows of `x @ weight.T`. The compiler drops the sums of any further rows."""
    rows, columns, zero = _four(row, row + count - 1), _four(column, len(weight) - 1), splat(ZERO)
    a = b = c = d = zero, zero, zero, zero
    for step in range(x.shape[1] // LANES):
        k = step * LANES
        prefetch(weight, column + 8, 4 * k)  # the tile after the next
        inputs = load(x, rows[0], k), load(x, rows[1], k), load(x, rows[2], k), load(x, rows[3], k)
        a = _fma4(load(weight, columns[0], k), inputs, a)
        b = _fma4(load(weight, columns[1], k), inputs, b)
        c = _fma4(load(weight, columns[2], k), inputs, c)
        d = _fma4(load(weight, columns[3], k), inputs, d)
    _write(out, row, columns, (a[0], b[0], c[0], d[0]))
    if count > 1:
        _write(out, row + 1, columns, (a[1], b[1], c[1], d[1]))
    if count > 2:
        _write(out, row + 2, columns, (a[2], b[2], c[2], d[2]))
    if count > 3:
        _write(out, row + 3, columns, (a[3], b[3], c[3], d[3]))


@_inline
def _write(out, row, columns, vectors):
    out[row, columns[0]], out[row, columns[1]], out[row, columns[2]], out[row, columns[3]] = totals(vectors)


@njit(**_OPTIONS, _nrt=False)
def _product(x, weight, out, start, end):
    """Compute the columns of `x @ weight.T` from `start` to `end`."""
    block = max(BLOCK_BYTES // (4 * x.shape[1] * ROWS), 4) * ROWS
    for band, number in np.ndindex((end - start + BAND - 1) // BAND, (len(x) + block - 1) // block):
        top, first = number * block, start + band * BAND
        for column in range(first, min(first + BAND, end), 4):
            for row in range(top, min(top + block, len(x)), ROWS):
                left = len(x) - row  # a constant count gives each tile its own loop
                if left >= ROWS:
                    _tile(x, weight, out, row, ROWS, column)
                elif left == 3:
                    _tile(x, weight, out, row, 3, column)
                elif left == 2:
                    _tile(x, weight, out, row, 2, column)
                else:
                    _tile(x, weight, out, row, 1, column)


@njit([f"void({_2}, {kind}[:, :], {_2}, intp)" for kind in ("float32", "int16")], parallel=True, **_OPTIONS)
def linear(x, weight, out, threads):
    """Compute `x @ weight.T`. An int16 weight holds the bits of bf16 numbers."""
    share = (len(weight) + 4 * threads - 1) // (4 * threads) * 4
    if threads == 1:
        _product(x, weight, out, 0, len(weight))
    else:
        for part in prange(threads):
            _product(x, weight, out, np.intp(part) * share, min((np.intp(part) + 1) * share, len(weight)))


@njit(fastmath=False, cache=True, error_model="numpy")
def _round_rows(x, scale):
    """Round as `ternary.round_rows` does, to the bit. Also return each row's sum of levels, and its divisor."""
    levels, sums, divisors = (
        np.empty(x.shape, np.int16),
        np.empty(len(x), np.int32),
        np.empty(len(x), np.float32),
    )
    for row in range(len(x)):
        values, own, peak, total = contiguous(x[row]), levels[row], np.float32(1e-5).view(np.int32), 0
        for k in range(len(values)):  # magnitudes order as their bits do, with NaN last
            peak = max(peak, np.int32(np.float32(values[k]).view(np.int32) & 0x7FFFFFFF))
        factor = ONE / np.int32(peak).view(np.float32) * np.float32(127)
        for k in range(len(values)):
            scaled = values[k] * factor
            own[k] = np.int16(np.rint(scaled if scaled == scaled else ZERO))
            total += own[k]
        sums[row], divisors[row] = total, scale * factor
    return levels, sums, divisors


@njit(fastmath=False, cache=True, error_model="numpy", forceinline=True)
def _write_packed(rounded, packed, out, line, row, dots):
    """Add the columns that fill no vector to a line's four dot products with a row, and write them out scaled."""
    (levels, sums, divisors), (height, width) = rounded, packed.shape
    for pair in range(4):
        total = dots[pair] >> 2 * pair
        for k in range(width - width % (2 * LANES), width):
            total += (packed[line, k] >> 2 * pair & 3) * np.intp(levels[row, k])
        # A code is its weight + 1.
        out[row, pair * height + line] = np.float32(total - sums[row]) / divisors[row]


@njit(fastmath=False, cache=True, error_model="numpy", _nrt=False)
def _packed_product(rounded, packed, out, start, end):
    levels, width = rounded[0], packed.shape[1]
    whole, block = width - width % (2 * LANES), max(BLOCK_BYTES // (4 * width), 2) * 2
    for top in range(0, len(levels), block):
        for line in range(start, end):
            for row in range(top, min(top + block, len(levels)), PACKED_ROWS):
                if PACKED_ROWS == 2 and row + 1 < len(levels):
                    dots = masked_dots(packed, line, 0, whole, (levels[row], levels[row + 1]))
                    _write_packed(rounded, packed, out, line, row, dots[0])
                    _write_packed(rounded, packed, out, line, row + 1, dots[1])
                else:
                    _write_packed(
                        rounded,
                        packed,
                        out,
                        line,
                        row,
                        masked_dots(packed, line, 0, whole, (levels[row],))[0],
                    )


@njit(f"void({_2}, uint8[:, :], {_1}, {_2}, intp)", parallel=True, **_OPTIONS)
def packed_linear(x, packed, scale, out, threads):
    """Round the rows of `x` to int8, multiply them by a packed ternary matrix, and undo both scales."""
    levels, sums, divisors = _round_rows(x, scale[0])
    share = (len(packed) + threads - 1) // threads
    if threads == 1:
        _packed_product((levels, sums, divisors), packed, out, 0, len(packed))
    else:
        for part in prange(threads):
            start = np.intp(part) * share
            _packed_product((levels, sums, divisors), packed, out, start, min(start + share, len(packed)))


@njit(f"void({_2}, {_1}, float32, {_2})", **_OPTIONS)
def rms_norm(x, weight, eps, out):
    for row in range(len(x)):
        values, normed, squares = contiguous(x[row]), contiguous(out[row]), ZERO
        for k in range(len(values)):
            squares += values[k] * values[k]
        inverse = ONE / np.sqrt(squares / np.float32(len(values)) + eps)
        for k in range(len(values)):
            normed[k] = values[k] * inverse * weight[k]


@njit(f"void({_2}, {_2}, {_2})", **_OPTIONS)
def swiglu(gate, up, out):
    for row in range(len(gate)):
        x, factor, result = contiguous(gate[row]), contiguous(up[row]), contiguous(out[row])
        for k in range(len(x)):
            result[k] = x[k] / (ONE + _exp(-x[k])) * factor[k]


@njit(f"void({_4}, {_4}, {_4}, {_4})", **_OPTIONS, _nrt=False)
def rope(x, cos, sin, out):
    half = cos.shape[3]
    for row, head, token in np.ndindex(x.shape[:3]):
        own, turned = contiguous(x[row, head, token]), contiguous(out[row, head, token])
        c, s = contiguous(cos[row, 0, token]), contiguous(sin[row, 0, token])
        for k in range(half):
            turned[k] = own[k] * c[k] - own[half + k] * s[k]
        for k in range(half):
            turned[half + k] = own[half + k] * c[k] + own[k] * s[k]


@njit(f"void({_4}, int64[:, :], {_4})", **_OPTIONS)
def write_at(new, positions, cache):
    """Write [batch, heads, tokens, head_dim] into the cache, at `positions`, [batch, tokens]."""
    for row, head, token in np.ndindex(new.shape[:3]):
        if not 0 <= positions[row, token] < cache.shape[2]:
            raise IndexError("A position is outside the cache.")
        source, target = (
            contiguous(new[row, head, token]),
            contiguous(cache[row, head, positions[row, token]]),
        )
        for k in range(len(source)):
            target[k] = source[k]


@njit(**_OPTIONS, _nrt=False)
def _softmax(scores, seen):
    """Turn `scores` into probabilities in place. They are 0 where `seen` is false, and past its end."""
    peak, total = np.int32(-(2**31)), ZERO
    for k in range(len(seen)):  # with its other bits flipped, a negative float orders as an integer does
        bits = np.float32(scores[k] if seen[k] else np.float32(-np.inf)).view(np.int32)
        peak = max(peak, np.int32(bits ^ (bits >> 31 & 0x7FFFFFFF)))
    largest = np.int32(peak ^ (peak >> 31 & 0x7FFFFFFF)).view(np.float32)
    for k in range(len(seen)):
        weight = _exp(scores[k] - largest)
        scores[k] = weight if seen[k] else ZERO
        total += scores[k]
    for k in range(len(seen)):
        scores[k] *= ONE / total
    for k in range(len(seen), len(scores)):
        scores[k] = ZERO


@njit(**_OPTIONS)
def _attend(q, k, v, mask, out, part, parts):
    """Compute a share of the attention, for four queries of one key head at a time."""
    (batch, heads, tokens, width), kv_heads = q.shape, k.shape[1]
    group = heads // kv_heads
    quads = (group * tokens + 3) // 4
    queries, scores = np.zeros((4, width), np.float32), np.zeros((4, k.shape[2]), np.float32)
    ends, items, scale = (
        np.full((batch, tokens), k.shape[2]),
        batch * kv_heads * quads,
        np.float32(width**-0.5),
    )
    for row, token in np.ndindex(ends.shape):
        while ends[row, token] and not mask[row, token, ends[row, token] - 1]:
            ends[row, token] -= 1
    for item in range(items * part // parts, items * (part + 1) // parts):
        row, head, first = item // quads // kv_heads, item // quads % kv_heads, item % quads * 4
        count, end = min(group * tokens - first, 4), 0
        for n in range(count):
            token, member = divmod(first + n, group)
            end = max(end, ends[row, token])
            for d in range(width):
                queries[n, d] = q[row, head * group + member, token, d] * scale
        _product(queries[:count], k[row, head, :end], scores, 0, end)
        for n in range(count):
            token = (first + n) // group
            _softmax(contiguous(scores[n, :end]), contiguous(mask[row, token, : ends[row, token]]))
        values = v[row, head]
        for d in range(0, width, LANES):
            zero = splat(ZERO)
            sums = zero, zero, zero, zero
            for key in range(end):
                if d % (4 * LANES) == 0:
                    prefetch(values, key + 8, d)
                p = splat(scores[0, key]), splat(scores[1, key]), splat(scores[2, key]), splat(scores[3, key])
                sums = _fma4(load(values, key, d), p, sums)
            for n in range(count):
                token, member = divmod(first + n, group)
                store(out[row, token], head * group + member, d, sums[n])


@njit(f"void({_4}, {_4}, {_4}, boolean[:, :, :], {_4}, intp)", parallel=True, **_OPTIONS)
def attention(q, k, v, mask, out, threads):
    """Compute `cached_attention` into [batch, tokens, heads, head_dim]. `mask` is [batch, tokens, keys]."""
    if threads == 1:
        _attend(q, k, v, mask, out, 0, 1)
    else:
        for part in prange(threads):
            _attend(q, k, v, mask, out, np.intp(part), threads)
