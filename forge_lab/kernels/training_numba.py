"""A CPU's fp32 loops for a training step: causal attention and RoPE.

Attention takes `BLOCK` queries at a time, against the keys up to their last. Its scores are [keys, queries], so
that each lane of a vector is one query's softmax. No sum is shared between threads, so their number changes nothing.
"""

import math

import numpy as np
from llvmlite import ir
from numba import float32, float64, njit, prange
from numba.extending import intrinsic

from forge_lab.kernels.vectors_numba import LANES, fma, load, splat, store, vector

BLOCK = 2 * LANES
_ROUNDER = 1.5 * 2**23 + 127  # adding it rounds to a whole number, and leaves an exponent in the low bits
_SERIES = tuple(np.float32(1 / math.factorial(power)) for power in range(6, -1, -1))
_inner = njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)  # quicker to compile
_HEADS = float32[:, :, :, :]  # with any strides, so that one compile serves all. The last must be contiguous


def _loop(*types):
    return njit(types, nogil=True, cache=True, parallel=True)


@intrinsic
def _maximum(_, a, b):
    """Return the larger in each lane, and `b` where either is NaN."""

    def emit(context, builder, signature, arguments):
        return builder.select(builder.fcmp_ordered(">", *arguments), *arguments)

    return vector(vector, vector), emit


@intrinsic
def _power_of_two(_, biased):
    """Move each lane's nine lowest bits to its sign and exponent, which makes 2 ** (those bits - 127)."""

    def emit(context, builder, signature, arguments):
        bits = ir.VectorType(ir.IntType(32), LANES)
        shifted = builder.shl(builder.bitcast(arguments[0], bits), bits([23] * LANES))
        return builder.bitcast(shifted, arguments[0].type)

    return vector(vector), emit


@_inner
def _add(a, b):
    return fma(a, splat(1), b)


@_inner
def _times(a, b):
    return fma(a, b, splat(-0.0))


@_inner
def _exp(x):
    """Return 2ⁿ exp(x - n ln 2) for the nearest whole n. It is exactly 0 below -88, and NaN for NaN."""
    x = _maximum(splat(-88), x)
    rounded = fma(x, splat(1 / math.log(2)), splat(_ROUNDER))
    rest = fma(_add(rounded, splat(-_ROUNDER)), splat(-math.log(2)), x)
    series = splat(0)
    for term in _SERIES:
        series = fma(series, rest, splat(term))
    return _times(series, _power_of_two(rounded))


@_inner
def _multiply(a, b, out, add):
    """Write a @ b to `out`, or add it. The sums of 4 rows and `BLOCK` columns stay in registers."""
    for tile in range(len(a) // 4):
        row = 4 * tile
        for left in range(0, b.shape[1], BLOCK):
            right = left + LANES
            l0 = l1 = l2 = l3 = r0 = r1 = r2 = r3 = splat(0)
            for k in range(len(b)):
                first, second = load(b, k, left), load(b, k, right)
                a0, a1 = splat(a[row, k]), splat(a[row + 1, k])
                a2, a3 = splat(a[row + 2, k]), splat(a[row + 3, k])
                l0, l1, l2, l3 = (
                    fma(a0, first, l0),
                    fma(a1, first, l1),
                    fma(a2, first, l2),
                    fma(a3, first, l3),
                )
                r0, r1 = fma(a0, second, r0), fma(a1, second, r1)
                r2, r3 = fma(a2, second, r2), fma(a3, second, r3)
            for column, sums in ((left, (l0, l1, l2, l3)), (right, (r0, r1, r2, r3))):
                for n in range(4):
                    store(out, row + n, column, _add(load(out, row + n, column), sums[n]) if add else sums[n])


@_inner
def _copy(source, target, factor):
    """Copy the rows that both have, times `factor`. Returns `target`."""
    for row in range(min(len(source), len(target))):
        for column in range(0, source.shape[1], LANES):
            store(target, row, column, _times(load(source, row, column), splat(factor)))
    return target


@_inner
def _zeros(x):
    """Return zeros like [tokens, head_dim], with enough rows to fill the last block."""
    return np.zeros((-(-len(x) // BLOCK) * BLOCK, x.shape[1]), np.float32)


@_inner
def _dots(keys, queries, out):
    """Write keys @ queries.T to `out`, for one block of queries."""
    columns = np.empty((queries.shape[1], BLOCK), np.float32)
    for feature in range(len(columns)):
        for query in range(BLOCK):
            columns[feature, query] = queries[query, feature]
    _multiply(keys, columns, out, False)


@_inner
def _scores(keys, queries, out):
    """Like `_dots`, with -inf where a key comes after the query. The queries are those of the last keys."""
    _dots(keys, queries, out)
    for key in range(BLOCK):
        for query in range(key):
            out[len(keys) - BLOCK + key, query] = -np.inf


@_inner
def _attend(q, k, v, scale, out, statistics):
    queries, keys, values = _copy(q, _zeros(q), scale), _copy(k, _zeros(q), 1.0), _copy(v, _zeros(q), 1.0)
    weights, mixed = np.empty((len(keys), BLOCK), np.float32), np.empty((BLOCK, q.shape[1]), np.float32)
    for start in range(0, len(q), BLOCK):
        end = start + BLOCK
        _scores(keys[:end], queries[start:end], weights)
        for lane in range(0, BLOCK, LANES):
            highest, total = splat(-np.inf), splat(0)
            for key in range(end):
                highest = _maximum(highest, load(weights, key, lane))
            for key in range(end):
                weight = _exp(fma(highest, splat(-1), load(weights, key, lane)))
                store(weights, key, lane, weight)
                total = _add(total, weight)
            store(statistics, 0, start + lane, highest)
            store(statistics, 1, start + lane, total)
        _multiply(weights[:end].T, values[:end], mixed, False)
        for query in range(BLOCK):
            statistics[1, start + query] = factor = 1 / statistics[1, start + query]
            for column in range(0, q.shape[1] if start + query < len(q) else 0, LANES):
                store(out, start + query, column, _times(load(mixed, query, column), splat(factor)))


@_loop(_HEADS, _HEADS, _HEADS, float64, _HEADS, _HEADS)
def attend(q, k, v, scale, out, statistics):
    """Write causal attention to `out`. `statistics` gets each query's highest score and its softmax's factor.

    All are [batch, heads, tokens, head_dim], but for `statistics`: [batch, heads, 2, at least tokens + BLOCK].
    """
    for task in prange(q.shape[0] * q.shape[1]):
        row, head = divmod(np.intp(task), q.shape[1])
        shared = head * k.shape[1] // q.shape[1]
        _attend(q[row, head], k[row, shared], v[row, shared], scale, out[row, head], statistics[row, head])


@_inner
def _attend_backward(q, k, v, scale, statistics, upstream):
    queries, keys, values = _copy(q, _zeros(q), scale), _copy(k, _zeros(q), 1.0), _copy(v, _zeros(q), 1.0)
    above = _copy(upstream, _zeros(q), 1.0)
    grad_q, grad_k, grad_v = _zeros(q), _zeros(q), _zeros(q)
    weights, slopes = np.empty((len(keys), BLOCK), np.float32), np.empty((len(keys), BLOCK), np.float32)
    for start in range(0, len(q), BLOCK):
        end = start + BLOCK
        _scores(keys[:end], queries[start:end], weights)
        _dots(values[:end], above[start:end], slopes)
        for lane in range(0, BLOCK, LANES):
            highest, factor = load(statistics, 0, start + lane), load(statistics, 1, start + lane)
            mean = splat(0)  # of a query's slopes, under its softmax
            for key in range(end):
                weight = _times(_exp(fma(highest, splat(-1), load(weights, key, lane))), factor)
                store(weights, key, lane, weight)
                mean = fma(weight, load(slopes, key, lane), mean)
            for key in range(end):
                centred = fma(mean, splat(-1), load(slopes, key, lane))
                store(slopes, key, lane, _times(load(weights, key, lane), centred))
        _multiply(slopes[:end].T, keys[:end], grad_q[start:end], False)
        _multiply(slopes[:end], queries[start:end], grad_k, True)
        _multiply(weights[:end], above[start:end], grad_v, True)
    return grad_q, grad_k, grad_v


@_loop(_HEADS, _HEADS, _HEADS, float64, *[_HEADS] * 5)
def attend_backward(q, k, v, scale, statistics, upstream, grad_q, grad_k, grad_v):
    """Write the gradients of `attend`. All have the shape of `q`: those of k and v are for each query head."""
    for task in prange(q.shape[0] * q.shape[1]):
        row, head = divmod(np.intp(task), q.shape[1])
        shared = head * k.shape[1] // q.shape[1]
        inputs = q[row, head], k[row, shared], v[row, shared]
        grads = _attend_backward(*inputs, scale, statistics[row, head], upstream[row, head])
        _copy(grads[0], grad_q[row, head], scale)
        _copy(grads[1], grad_k[row, head], 1.0)
        _copy(grads[2], grad_v[row, head], 1.0)


@_loop(_HEADS, _HEADS, _HEADS, float64, _HEADS)
def rotate(x, cos, sin, sign, out):
    """Apply RoPE to [batch, heads, tokens, head_dim], or with a `sign` of -1 undo it. The tables are half as wide."""
    half = cos.shape[3]
    for task in prange(x.shape[0] * x.shape[2]):
        row, token = divmod(np.intp(task), x.shape[2])
        heads, turned = x[row, :, token], out[row, :, token]
        cosines, sines = cos[row, :, token], sin[row, :, token]
        for head in range(len(heads)):
            for column in range(0, half, LANES):
                first, second = load(heads, head, column), load(heads, head, half + column)
                cosine, sine = load(cosines, head, column), _times(load(sines, head, column), splat(sign))
                store(turned, head, column, fma(_times(second, sine), splat(-1), _times(first, cosine)))
                store(turned, head, half + column, fma(first, sine, _times(second, cosine)))
