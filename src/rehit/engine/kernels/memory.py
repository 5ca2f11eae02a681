"""Moves vectors between arrays and registers. Nothing here checks bounds.

An array's last axis is contiguous, and its dtype says how 32 numbers are written along it:

    float32  as they are
    uint16   16-bit floats
    int16    whole numbers, which are only written
    uint8    unsigned codes
    uint32   4-bit codes, two to a byte: code i in the low half, code i + 16 in the high half
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from rehit.engine.kernels.numba_adapter import cgutils
from rehit.engine.kernels.target import HAS_HALF, STREAMS_WELL
from rehit.engine.kernels.vector import (
    FLOATS,
    INTEGERS,
    LANES,
    VECTOR,
    join,
    larger,
    repeat,
    shuffle,
    smaller,
    split,
)

ROUNDER = 1.5 * 2**23  # adding this to a float32 rounds it to a whole number, which lies in the low bits

_HALVES = ir.VectorType(ir.HalfType(), LANES)
_SHORTS = ir.VectorType(ir.IntType(16), LANES)
_BYTES = ir.VectorType(ir.IntType(8), LANES)
_PAIRS = ir.VectorType(ir.IntType(32), LANES // 2)
_BYTE_PAIRS = ir.VectorType(ir.IntType(8), LANES // 2)
_LARGEST_HALF = 65504.0


def _from_half(builder: Any, bits: Any) -> Any:
    if HAS_HALF:
        return builder.fpext(builder.bitcast(bits, _HALVES), FLOATS)
    # Move the sign and the other bits to their places in a float, then correct the exponent's bias.
    moved = builder.shl(builder.sext(bits, INTEGERS), INTEGERS(13))
    return builder.fmul(builder.bitcast(builder.and_(moved, INTEGERS(0x8FFFE000)), FLOATS), FLOATS(2.0**112))


def _to_half(builder: Any, floats: Any) -> Any:
    """Always finite, since attention multiplies the unused part of a page by zero."""
    floats = smaller(builder, larger(builder, floats, FLOATS(-_LARGEST_HALF)), FLOATS(_LARGEST_HALF))
    if HAS_HALF:
        return builder.bitcast(builder.fptrunc(floats, _HALVES), _SHORTS)
    bits = builder.bitcast(builder.fmul(floats, FLOATS(2.0**-112)), INTEGERS)
    sign = builder.and_(builder.lshr(bits, INTEGERS(16)), INTEGERS(0x8000))
    rounded = builder.lshr(builder.add(bits, INTEGERS(0x1000)), INTEGERS(13))
    return builder.trunc(builder.or_(sign, rounded), _SHORTS)


def _to_whole(builder: Any, floats: Any) -> Any:
    return builder.trunc(builder.bitcast(builder.fadd(floats, FLOATS(ROUNDER)), INTEGERS), _SHORTS)


def _from_nibbles(builder: Any, packed: Any) -> Any:
    pairs = builder.zext(packed, _PAIRS)
    low, high = builder.and_(pairs, _PAIRS(15)), builder.lshr(pairs, _PAIRS(4))
    return builder.sitofp(shuffle(builder, low, high, range(LANES)), FLOATS)


# For each dtype: what 32 numbers are in memory, and how they become floats.
_FORMATS: dict[Any, tuple[Any, Any]] = {
    types.float32: (FLOATS, lambda builder, floats: floats),
    types.uint16: (_SHORTS, _from_half),
    types.uint8: (_BYTES, lambda builder, codes: builder.sitofp(builder.zext(codes, INTEGERS), FLOATS)),
    types.uint32: (_BYTE_PAIRS, _from_nibbles),
}


def pointers(context: Any, builder: Any, signature: Any, arguments: Any, count: int = 1) -> list[Any]:
    """To `array[index]`, the first two arguments, and to the same place in the rows after it."""
    array_type, index_type = signature.args[:2]
    array = context.make_array(array_type)(context, builder, arguments[0])
    *strides, _ = cgutils.unpack_tuple(builder, array.strides)
    numbers = zip(cgutils.unpack_tuple(builder, arguments[1]), index_type, strict=True)
    *index, column = (context.cast(builder, number, kind, types.intp) for number, kind in numbers)
    start = builder.bitcast(builder.gep(array.data, [column]), cgutils.voidptr_t)
    for number, stride in zip(index, strides, strict=True):
        start = builder.gep(start, [builder.mul(number, stride)])
    others = [builder.gep(start, [builder.mul(strides[-1], cgutils.intp_t(row))]) for row in range(1, count)]
    return [builder.bitcast(pointer, array.data.type) for pointer in (start, *others)]


def _read(builder: Any, pointer: Any, dtype: Any) -> Any:
    stored, decode = _FORMATS[dtype]
    return decode(builder, builder.load(builder.bitcast(pointer, stored.as_pointer()), align=1))


@intrinsic
def load(typing: Any, array: Any, index: Any) -> Any:
    """The 32 numbers from `array[index]` on."""

    def lower(context: Any, builder: Any, *call: Any) -> Any:
        return join(builder, [_read(builder, pointers(context, builder, *call)[0], array.dtype)])

    return VECTOR(array, index), lower


@intrinsic
def load_rows(typing: Any, array: Any, index: Any, like: Any) -> Any:
    """As `load`, from as many successive rows as `like` has."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        rows = pointers(context, builder, signature, arguments, like.rows)
        return join(builder, [_read(builder, row, array.dtype) for row in rows])

    return like(array, index, like), lower


@intrinsic
def load_column(typing: Any, array: Any, index: Any, like: Any) -> Any:
    """`array[index]` and the floats below it, each repeated across one row, as many as `like` has."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        rows = pointers(context, builder, signature, arguments, like.rows)
        return join(builder, [repeat(builder, builder.load(row)) for row in rows])

    return like(array, index, like), lower


@intrinsic
def store(typing: Any, array: Any, index: Any, vectors: Any) -> Any:
    """Write each row of `vectors`, the first at `array[index]`, as floats or whole numbers."""
    encode = {types.float32: None, types.uint16: _to_half, types.int16: _to_whole}[array.dtype]

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        rows = pointers(context, builder, signature, arguments, vectors.rows)
        for pointer, floats in zip(rows, split(builder, arguments[2]), strict=True):
            value = encode(builder, floats) if encode else floats
            builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=1)

    return types.none(array, index, vectors), lower


@intrinsic
def store_column(typing: Any, array: Any, index: Any, vector: Any) -> Any:
    """Write a vector downwards from `array[index]`, as 16-bit floats."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        halves = _to_half(builder, *split(builder, arguments[2]))
        for lane, pointer in enumerate(pointers(context, builder, signature, arguments, LANES)):
            builder.store(builder.extract_element(halves, ir.IntType(32)(lane)), pointer)

    return types.none(array, index, VECTOR), lower


@intrinsic
def address(typing: Any, array: Any, index: Any) -> Any:
    """Of `array[index]`, which need not exist."""

    def lower(context: Any, builder: Any, *call: Any) -> Any:
        return builder.ptrtoint(*pointers(context, builder, *call), cgutils.intp_t)

    return types.intp(array, index), lower


def emit_prefetch(builder: Any, pointer: Any, is_reused: bool) -> None:
    word = ir.IntType(32)
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, word, word, word])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    for_reading, locality, as_data = word(0), word(3 if is_reused else 0 if STREAMS_WELL else 2), word(1)
    builder.call(function, [pointer, for_reading, locality, as_data])


def _prefetcher(is_reused: bool) -> Any:
    @intrinsic
    def fetch(typing: Any, address: Any) -> Any:
        def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            emit_prefetch(builder, builder.inttoptr(arguments[0], cgutils.voidptr_t), is_reused)

        return types.none(types.intp), lower

    return fetch


# These start to bring an address into the cache, to stay or to be read once. Any address is harmless.
prefetch, prefetch_once = _prefetcher(True), _prefetcher(False)
