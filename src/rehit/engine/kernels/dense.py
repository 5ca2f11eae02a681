"""The parts of a layer that treat each token alone: norms, projections and the gated MLP."""

import math
from typing import Any, NamedTuple

from rehit.engine.kernels.integers import BLOCK, LINE_INPUTS, dot
from rehit.engine.kernels.memory import ROUNDER, address, load, load_column, load_rows, prefetch, store
from rehit.engine.kernels.target import inlined, kernel
from rehit.engine.kernels.team import Team, shared
from rehit.engine.kernels.tiles import over_rows
from rehit.engine.kernels.vector import LANES, height, largest, maximum, minimum, power_of_two, total, zeros

LOG2_E = math.log2(math.e)
LARGEST_WEIGHT = 2047

# By Cauchy-Schwarz, no sum passes 31 bits if a block of activations, as a vector, is no longer than this.
_LONGEST_BLOCK = 0.99 * 2**31 / (LARGEST_WEIGHT * math.sqrt(BLOCK))
_LARGEST_ACTIVATION = 32_700
_BAND = 96  # rows multiplied by all tiles in one go, so that the rows stay in the L2 cache
_NORM_BAND = 4
_TAYLOR = tuple(math.log(2) ** power / math.factorial(power) for power in range(6, -1, -1))


class Matrix(NamedTuple):
    """The same projection of every layer: `x @ (tiles * scales) + bias`."""

    tiles: Any  # [layer × tile, line, code], as in integers.py
    scales: Any  # [layer × tile, block, output]
    bias: Any  # [layer × tile, output]
    num_tiles: int  # in a layer


class Inputs(NamedTuple):
    """A projection's inputs: `codes * scales`."""

    codes: Any  # [block, token, channel], 16-bit integers
    scales: Any  # [token, block]


@inlined
def exp2(x: Any) -> Any:
    """2 ** x to a float's precision, and exactly zero below 2 ** -126."""
    x = minimum(maximum(x, -127.0), 126.0)
    whole = (x + ROUNDER) - ROUNDER
    fraction = x - whole
    series = fraction * _TAYLOR[0] + _TAYLOR[1]
    for coefficient in _TAYLOR[2:]:
        series = series * fraction + coefficient
    return series * power_of_two(whole)


@kernel
def quantise(team: Team, out: Inputs, x: Any, rows: Any, size: int, norm: Any, epsilon: float) -> None:
    """Round the given rows of `x` into the first rows of `out`, after an RMS norm unless `norm` is None."""
    for task in shared(team, -(-len(rows) // _NORM_BAND)):
        for row in range(task * _NORM_BAND, min((task + 1) * _NORM_BAND, len(rows))):
            source, factor = rows[row], 1.0
            if norm is not None:
                squares = zeros(1)
                for column in range(0, size, LANES):
                    part = load(x, (source, column))
                    squares += part * part
                factor = 1 / math.sqrt(total(squares) / size + epsilon)
            for start in range(0, size, BLOCK):
                columns = range(start, min(start + BLOCK, size), LANES)
                squares, top = zeros(1), zeros(1) + 1e-30
                for column in columns:
                    part = _gained(x, source, column, norm)
                    squares += part * part
                    top = maximum(top, part * part)
                unit = math.sqrt(
                    max(largest(top) / _LARGEST_ACTIVATION**2, total(squares) / _LONGEST_BLOCK**2)
                )
                for column in columns:
                    store(
                        out.codes,
                        (start // BLOCK, row, column - start),
                        _gained(x, source, column, norm) * (1 / unit),
                    )
                out.scales[row, start // BLOCK] = unit * factor


@inlined
def _gained(x: Any, row: int, column: int, norm: Any) -> Any:
    if norm is None:
        return load(x, (row, column))
    return load(x, (row, column)) * load(norm, (column,))


@kernel
def project(team: Team, out: Any, x: Inputs, num_rows: int, matrix: Matrix, layer: int, add: bool) -> None:
    """`out = matrix(x)`, or `out += matrix(x)`. It may also write a few rows past `num_rows`."""
    for task in shared(team, -(-num_rows // _BAND) * matrix.num_tiles):
        band, tile = divmod(task, matrix.num_tiles)
        _multiply(band * _BAND, min((band + 1) * _BAND, num_rows), out, x, matrix, layer, tile, add)


@kernel
def project_gated(
    team: Team, out: Any, both: Any, x: Inputs, num_rows: int, matrix: Matrix, layer: int
) -> None:
    """`out = silu(gate(x)) * up(x)`. Gate and up alternate by tile, in the matrix and in `both`."""
    num_pairs = matrix.num_tiles // 2
    for task in shared(team, -(-num_rows // _BAND) * num_pairs):
        band, pair = divmod(task, num_pairs)
        start, stop = band * _BAND, min((band + 1) * _BAND, num_rows)
        for tile in range(2 * pair, 2 * pair + 2):
            _multiply(start, stop, both, x, matrix, layer, tile, False)
        for row in range(start, stop):
            gate, up = load(both, (row, 2 * pair * LANES)), load(both, (row, (2 * pair + 1) * LANES))
            store(out, (row, pair * LANES), gate * up / (1.0 + exp2(gate * -LOG2_E)))


@kernel
def _multiply(
    start: int, stop: int, out: Any, x: Inputs, matrix: Matrix, layer: int, tile: int, add: bool
) -> None:
    """One tile of outputs, for the rows from `start` to before `stop`."""
    index = layer * matrix.num_tiles + tile
    for offset in (0, LANES // 2):  # these are not on the path of the tiles' own prefetches
        prefetch(address(matrix.bias, (index + 1, offset)))
        for block in range(matrix.scales.shape[1]):
            prefetch(address(matrix.scales, (index + 1, block, offset)))
    _multiply_rows(start, stop, out, x, matrix, index, tile * LANES, add)


@over_rows((12, 8, 4, 2, 1), may_overrun=True)
@kernel
def _multiply_rows(
    sums: Any, row: int, out: Any, x: Inputs, matrix: Matrix, tile: int, column: int, add: bool
) -> Any:
    sums += load(matrix.bias, (tile, 0))
    for block in range(matrix.scales.shape[1]):
        line = block * (BLOCK // LINE_INPUTS)
        num_lines = min(BLOCK // LINE_INPUTS, matrix.tiles.shape[1] - line)
        products = dot(x.codes, (block, row, 0), matrix.tiles, (tile, line, 0), num_lines, sums)
        sums += products * load(matrix.scales, (tile, block, 0)) * load_column(x.scales, (row, block), sums)
    if add:
        sums += load_rows(out, (row, column), sums)
    store(out, (row, column), sums)
    return height(sums)
