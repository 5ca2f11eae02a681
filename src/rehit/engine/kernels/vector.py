"""`Vectors`: a few rows of 32 floats that live in registers. LLVM splits each over what the CPU has.

`+ - * /` work lane by lane, and a single row or a number is repeated to fit, as in NumPy.
A product that feeds a sum becomes one fused instruction.
"""

import operator
from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from rehit.engine.kernels.numba_adapter import cgutils

LANES = 32

FLOATS = ir.VectorType(ir.FloatType(), LANES)
INTEGERS = ir.VectorType(ir.IntType(32), LANES)


class Vectors(types.Type):
    def __init__(self, rows: int) -> None:
        self.rows = rows
        super().__init__(f"Vectors({rows})")


@register_model(Vectors)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, vectors: Vectors) -> None:
        super().__init__(manager, vectors, ir.ArrayType(FLOATS, vectors.rows))


VECTOR = Vectors(1)


def join(builder: Any, rows: Sequence[Any]) -> Any:
    return cgutils.pack_array(builder, rows)


def split(builder: Any, vectors: Any) -> Any:
    return cgutils.unpack_tuple(builder, vectors)


def shuffle(builder: Any, first: Any, second: Any, lanes: Sequence[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(ir.IntType(32), len(lanes))(list(lanes)))


def repeat(builder: Any, number: Any) -> Any:
    single = builder.insert_element(ir.VectorType(number.type, 1)(None), number, ir.IntType(32)(0))
    return shuffle(builder, single, single, [0] * LANES)


def larger(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


def smaller(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", left, right), left, right)


def maximum(left: Any, right: Any) -> Any:
    """Lane by lane. Where `left` is not a number, `right` is taken."""


def minimum(left: Any, right: Any) -> Any:
    """Lane by lane. Where `left` is not a number, `right` is taken."""


def _define_lanewise(function: Any, emit: Any) -> None:
    @type_callable(function)
    def result_type(context: Any) -> Any:
        def typer(left: Any, right: Any) -> Any:
            heights = [side.rows for side in (left, right) if isinstance(side, Vectors)]
            return Vectors(max(heights)) if heights else None

        return typer

    @lower_builtin(function, Vectors, Vectors)
    @lower_builtin(function, Vectors, types.Number)
    @lower_builtin(function, types.Number, Vectors)
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def rows_of(kind: Any, value: Any) -> Any:
            if isinstance(kind, Vectors):
                rows = split(builder, value)
            else:
                rows = [repeat(builder, context.cast(builder, value, kind, types.float32))]
            return rows * (signature.return_type.rows // len(rows))

        left, right = map(rows_of, signature.args, arguments)
        return join(builder, [emit(builder, *pair) for pair in zip(left, right, strict=True)])


def _fusable(instruction: str) -> Any:
    return lambda builder, left, right: getattr(builder, instruction)(left, right, flags=["contract"])


for _function, _emit in (
    (operator.add, _fusable("fadd")),
    (operator.iadd, _fusable("fadd")),
    (operator.sub, _fusable("fsub")),
    (operator.mul, _fusable("fmul")),
    (operator.truediv, _fusable("fdiv")),
    (maximum, larger),
    (minimum, smaller),
):
    _define_lanewise(_function, _emit)


def _reduction(emit: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        (row,) = split(builder, arguments[0])
        while (count := row.type.count) > 1:
            halves = (range(count // 2), range(count // 2, count))
            row = emit(builder, *(shuffle(builder, row, row, lanes) for lanes in halves))
        return builder.extract_element(row, ir.IntType(32)(0))

    return types.float32(VECTOR), lower


@intrinsic
def total(typing: Any, vector: Any) -> Any:
    return _reduction(_fusable("fadd"))


@intrinsic
def largest(typing: Any, vector: Any) -> Any:
    return _reduction(larger)


@intrinsic(prefer_literal=True)
def zeros(typing: Any, rows: Any) -> Any:
    """`rows` is a constant, or vectors whose height is wanted."""
    result = rows if isinstance(rows, Vectors) else Vectors(rows.literal_value)
    return result(rows), lambda context, *_: context.get_constant_null(result)


@intrinsic
def height(typing: Any, vectors: Any) -> Any:
    return types.intp(vectors), lambda context, *_: context.get_constant(types.intp, vectors.rows)


@intrinsic
def keep_lanes(typing: Any, vector: Any, start: Any, stop: Any, filler: Any) -> Any:
    """The vector with `filler` outside the lanes from `start` to before `stop`."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        start, stop, filler = (repeat(builder, number) for number in arguments[1:])
        lanes = INTEGERS(list(range(LANES)))
        inside = builder.and_(builder.icmp_signed(">=", lanes, start), builder.icmp_signed("<", lanes, stop))
        return join(builder, [builder.select(inside, *split(builder, arguments[0]), filler)])

    return VECTOR(VECTOR, types.int32, types.int32, types.float32), lower


@intrinsic
def power_of_two(typing: Any, vector: Any) -> Any:
    """Of whole numbers up to 127, by writing a float's exponent. The least, -127, gives zero."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        exponents = builder.add(builder.fptosi(*split(builder, arguments[0]), INTEGERS), INTEGERS(127))
        return join(builder, [builder.bitcast(builder.shl(exponents, INTEGERS(23)), FLOATS)])

    return VECTOR(VECTOR), lower
