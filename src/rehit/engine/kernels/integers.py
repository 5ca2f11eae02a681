"""The product of weights and activations, in whole numbers.

A CPU multiplies 16-bit integers twice as fast as 32-bit floats. Their sums are also exact, so a token's
result is the same to the last bit whatever else is in its step.

Weights lie in tiles of 32 outputs. A tile's line holds four inputs, as four runs of 32 codes: two runs for
the first pair of inputs and two for the second, each with that pair's codes for 16 outputs.

    int8   the four runs as they are
    int16  three runs, with a 12-bit code at the top of each word. The low bits spell the fourth run.
"""

from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.extending import intrinsic

from rehit.engine.kernels.memory import emit_prefetch, pointers
from rehit.engine.kernels.numba_adapter import cgutils
from rehit.engine.kernels.target import HAS_AVX2, HAS_AVX512, HAS_VNNI
from rehit.engine.kernels.vector import FLOATS, LANES, join, shuffle

BLOCK = 256  # inputs that share a scale, in weights and in activations
LINE_INPUTS = 4

_WIDTH = 16 if HAS_AVX512 else 8 if HAS_AVX2 else 4  # sums in one register
_SUMS = ir.VectorType(ir.IntType(32), _WIDTH)
_CODES = ir.VectorType(ir.IntType(16), 2 * _WIDTH)
_PARTS = LANES // _WIDTH  # registers for a row of sums
_PREFETCH_BYTES = 4096

if HAS_AVX2:
    binding.initialize_native_asmparser()


def _assemble(builder: Any, text: str, constraints: str, *arguments: Any) -> Any:
    """One instruction that stays in place. LLVM's own order runs out of registers, at half the speed."""
    kind = ir.FunctionType(_SUMS, [argument.type for argument in arguments])
    return builder.asm(kind, text, constraints, arguments, side_effect=True)


def _repeated_pair(builder: Any, pointer: Any, offset: int) -> Any:
    """The two codes at `pointer[offset]`, all across a register."""
    if HAS_AVX2:
        return _assemble(builder, f"vpbroadcastd {2 * offset}($1), $0", "=v,r", pointer)
    pair = builder.load(builder.bitcast(_after(builder, pointer, offset), ir.IntType(32).as_pointer()))
    single = builder.insert_element(_SUMS(None), pair, ir.IntType(32)(0))
    return shuffle(builder, single, single, [0] * _WIDTH)


def _add_products(builder: Any, sums: Any, left: Any, pairs: Any) -> Any:
    """Add the products of two neighbouring codes to each sum."""
    if HAS_VNNI:
        return _assemble(builder, "vpdpwssd $3, $2, $0", "=v,0,v,v", sums, left, pairs)
    if HAS_AVX2:
        return builder.add(sums, _assemble(builder, "vpmaddwd $2, $1, $0", "=v,v,v", left, pairs))
    right = builder.bitcast(pairs, _CODES)
    for lanes in (range(0, 2 * _WIDTH, 2), range(1, 2 * _WIDTH, 2)):
        factors = (builder.sext(shuffle(builder, side, side, lanes), _SUMS) for side in (left, right))
        sums = builder.add(sums, builder.mul(*factors))
    return sums


def _read_runs(builder: Any, start: Any) -> list[Any]:
    """One register from each of a line's four runs."""
    stored = ir.VectorType(start.type.pointee, _CODES.count)

    def read(run: int) -> Any:
        return builder.load(
            builder.bitcast(_after(builder, start, run * LANES), stored.as_pointer()), align=1
        )

    if stored != _CODES:
        return [builder.sext(read(run), _CODES) for run in range(4)]
    top, middle, low = words = [read(run) for run in range(3)]
    ends = builder.or_(
        builder.shl(builder.and_(middle, _CODES(15)), _CODES(4)), builder.and_(low, _CODES(15))
    )
    fourth = builder.or_(builder.ashr(builder.shl(top, _CODES(12)), _CODES(4)), ends)
    return [*(builder.ashr(word, _CODES(4)) for word in words), fourth]


def _after(builder: Any, pointer: Any, count: int) -> Any:
    return builder.gep(pointer, [cgutils.intp_t(count)])


@intrinsic
def dot(typing: Any, x: Any, corner: Any, tiles: Any, first_line: Any, num_lines: Any, like: Any) -> Any:
    """`x[block, row:]` times some lines of a tile, as floats, for as many rows as `like` has.

    `corner` is (block, row, 0), and `first_line` is (tile, line, 0). The sums must fit in 32 bits.
    """
    line_codes = LANES * (4 if tiles.dtype == types.int8 else 3)

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        (first_row,), rows = pointers(context, builder, signature, arguments), range(like.rows)
        (start,) = pointers(context, builder, signature.replace(args=signature.args[2:]), arguments[2:])
        sums = [[cgutils.alloca_once_value(builder, _SUMS(0)) for _ in range(_PARTS)] for _ in rows]
        with cgutils.for_range(builder, arguments[4]) as loop:
            line = builder.gep(start, [builder.mul(loop.index, cgutils.intp_t(line_codes))])
            for ahead in range(0, line_codes * tiles.dtype.bitwidth // 8, 64):
                upcoming = _after(builder, builder.bitcast(line, cgutils.voidptr_t), _PREFETCH_BYTES + ahead)
                emit_prefetch(builder, upcoming, is_reused=like.rows > 4)
            inputs = builder.gep(first_row, [builder.mul(loop.index, cgutils.intp_t(LINE_INPUTS))])
            for part in range(_PARTS // 2):
                runs = _read_runs(builder, _after(builder, line, part * _CODES.count))
                for pair in range(2):
                    for row, row_sums in zip(rows, sums, strict=True):
                        pairs = _repeated_pair(builder, inputs, row * BLOCK + 2 * pair)
                        for total, run in zip(row_sums[part :: _PARTS // 2], runs[2 * pair :], strict=False):
                            builder.store(_add_products(builder, builder.load(total), run, pairs), total)
        return join(builder, [_as_floats(builder, list(map(builder.load, row))) for row in sums])

    return like(x, corner, tiles, first_line, types.intp, like), lower


def _as_floats(builder: Any, parts: list[Any]) -> Any:
    while len(parts) > 1:
        lanes = range(2 * parts[0].type.count)
        parts = [shuffle(builder, *pair, lanes) for pair in zip(parts[::2], parts[1::2], strict=True)]
    return builder.sitofp(parts[0], FLOATS)
