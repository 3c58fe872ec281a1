"""SIMD operations for numba, on vectors as wide as the CPU's registers. LLVM chooses the instructions.

numba's own vectoriser does not prefetch, and reaches about half of this speed. The last dimension of every array
must be contiguous.
"""

import numba
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.core.imputils import impl_ret_borrowed
from numba.extending import intrinsic, models, register_model

_FEATURES = numba.config.CPU_FEATURES or binding.get_host_cpu_features().flatten()
LANES = 16 if "+avx512f" in _FEATURES else 8 if "+avx" in _FEATURES else 4
_INT = ir.IntType(32)
_FLOATS, _INTS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(_INT, LANES)


class Vector(types.Type):
    """numba's type for `LANES` floats in a register."""


register_model(Vector)(lambda manager, kind: models.PrimitiveModel(manager, kind, _FLOATS))
vector = Vector("vector")


def _address(context, builder, signature, arguments):
    """Return the address of `array[row, column]`, which are a call's first three arguments."""
    kind = signature.args[0]
    array = context.make_array(kind)(context, builder, arguments[0])
    offset = builder.mul(arguments[1], builder.extract_value(array.strides, 0))
    return builder.gep(cgutils.pointer_add(builder, array.data, offset), [arguments[2]])


def _load(builder, address, count):
    kind = ir.VectorType(address.type.pointee, count)
    return builder.load(builder.bitcast(address, kind.as_pointer()), align=1)


def _prefetch(builder, address):
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT, _INT, _INT])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [builder.bitcast(address, cgutils.voidptr_t), _INT(0), _INT(2), _INT(1)])


def _neighbours(builder, a, b, count):
    """Return the first `count` even lanes, and odd lanes, of `a` followed by `b`."""
    return (
        builder.shuffle_vector(a, b, ir.VectorType(_INT, count)([*range(n, 2 * count, 2)])) for n in (0, 1)
    )


def _add_lanes(builder, add, vectors):
    """Return a tuple of four vectors' sums. Neighbouring lanes are added in pairs, so the four share the work."""
    first, second = (add(*_neighbours(builder, *vectors[n : n + 2], LANES)) for n in (0, 2))
    sums = add(*_neighbours(builder, first, second, LANES))
    while sums.type.count > 4:
        sums = add(*_neighbours(builder, sums, sums, sums.type.count // 2))
    return cgutils.pack_array(builder, [builder.extract_element(sums, _INT(n)) for n in range(4)])


@intrinsic
def load(_, array, row, column):
    """Return the numbers from `array[row, column]` on. An array of int16 holds the bits of bf16 numbers."""

    def emit(context, builder, signature, arguments):
        values = _load(builder, _address(context, builder, signature, arguments), LANES)
        if array.dtype == types.float32:
            return values
        return builder.bitcast(builder.shl(builder.zext(values, _INTS), _INTS([16] * LANES)), _FLOATS)

    return vector(array, types.intp, types.intp), emit


@intrinsic
def store(_, array, row, column, values):
    """Write a vector from `array[row, column]` on."""

    def emit(context, builder, signature, arguments):
        address = _address(context, builder, signature, arguments)
        builder.store(arguments[3], builder.bitcast(address, _FLOATS.as_pointer()), align=4)

    return types.void(array, types.intp, types.intp, vector), emit


@intrinsic
def prefetch(_, array, row, column):
    """Bring four vectors from `array[row, column]` on into the L2 cache. They may lie past the array's end."""

    def emit(context, builder, signature, arguments):
        first = _address(context, builder, signature, arguments)
        for offset in range(0, 4 * LANES, 512 // array.dtype.bitwidth):  # a cache line at a time
            _prefetch(builder, builder.gep(first, [_INT(offset)]))

    return types.void(array, types.intp, types.intp), emit


@intrinsic
def splat(_, value):
    """Return a vector that holds `value` in every lane."""

    def emit(context, builder, signature, arguments):
        first = builder.insert_element(_FLOATS(None), arguments[0], _INT(0))
        return builder.shuffle_vector(first, first, _INTS(None))

    return vector(types.float32), emit


@intrinsic
def fma(_, a, b, c):
    """Return a * b + c."""

    def emit(context, builder, signature, arguments):
        product = builder.fmul(*arguments[:2], flags=["contract"])
        return builder.fadd(product, arguments[2], flags=["contract"])

    return vector(vector, vector, vector), emit


@intrinsic
def totals(_, vectors):
    """Return the sum of the lanes of each of four vectors."""

    def emit(context, builder, signature, arguments):
        return _add_lanes(builder, builder.fadd, cgutils.unpack_tuple(builder, arguments[0]))

    return types.UniTuple(types.float32, 4)(vectors), emit


@intrinsic
def masked_dots(_, packed, line, start, length, levels):
    """Multiply `length` bytes from `packed[line, start]` on by each of `levels`, a tuple of int16 rows.

    Each row gets four dot products: one for each pair of a byte's bits, with the others masked out. `length` is a
    multiple of 2 * LANES. The sum of two neighbouring 16-bit products becomes one instruction.
    """

    def emit(context, builder, signature, arguments):
        wide, shorts = ir.VectorType(_INT, 2 * LANES), ir.VectorType(ir.IntType(16), 2 * LANES)
        first, index = _address(context, builder, signature, arguments), arguments[2].type
        rows = cgutils.unpack_tuple(builder, arguments[4])
        rows = [context.make_array(levels.dtype)(context, builder, row).data for row in rows]
        sums = [[cgutils.alloca_once_value(builder, _INTS(None)) for _ in range(4)] for _ in rows]
        with cgutils.for_range_slice(builder, index(0), arguments[3], index(2 * LANES)) as (column, _):
            _prefetch(builder, builder.gep(first, [builder.add(column, index(4096))]))
            codes = builder.zext(_load(builder, builder.gep(first, [column]), 2 * LANES), shorts)
            for row, own in zip(rows, sums, strict=True):
                factors = builder.sext(_load(builder, builder.gep(row, [column]), 2 * LANES), wide)
                for pair, total in enumerate(own):
                    masked = builder.and_(codes, shorts([3 << 2 * pair] * 2 * LANES))
                    products = builder.mul(builder.sext(masked, wide), factors)
                    added = builder.add(*_neighbours(builder, products, products, LANES))
                    builder.store(builder.add(builder.load(total), added), total)
        dots = (_add_lanes(builder, builder.add, [*map(builder.load, own)]) for own in sums)
        return cgutils.pack_array(builder, [*dots])

    result = types.UniTuple(types.UniTuple(types.int32, 4), len(levels))
    return result(packed, types.intp, types.intp, types.intp, levels), emit


@intrinsic
def contiguous(_, array):
    """Declare an array of one dimension contiguous, so that loops over it are vectorised."""

    def emit(context, builder, signature, arguments):
        return impl_ret_borrowed(context, builder, signature.return_type, arguments[0])

    return array.copy(layout="C")(array), emit
