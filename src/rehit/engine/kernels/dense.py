"""The parts of a layer that treat each token alone: norms, projections and the gated MLP."""

import math
from typing import Any, NamedTuple

from rehit.engine.kernels.memory import address, load, load_rows, prefetch, store
from rehit.engine.kernels.target import inlined, kernel
from rehit.engine.kernels.team import Team, shared
from rehit.engine.kernels.tiles import add_product, over_rows
from rehit.engine.kernels.vector import LANES, height, maximum, minimum, power_of_two, total, zeros

LOG2_E = math.log2(math.e)

_BAND = 96  # rows multiplied by all tiles in one go, so that the rows stay in the L2 cache
_NORM_BAND = 8
_PREFETCH_BYTES = 8192
_ROUNDER = 1.5 * 2**23  # adding and subtracting this rounds a float32 to a whole number
_TAYLOR = tuple(math.log(2) ** power / math.factorial(power) for power in range(6, -1, -1))


class Matrix(NamedTuple):
    """The same projection of every layer: `x @ (tiles * scale + outliers) + bias`."""

    tiles: Any  # [layer × tile, input, 32 outputs]
    scale: Any  # [layer, output]
    bias: Any  # [layer, output]
    outliers: Any  # (output, input, weight): what the tiles' format cannot hold
    first_outliers: Any  # [layer × tile]: where a tile's outliers begin


@inlined
def exp2(x: Any) -> Any:
    """2 ** x to a float's precision, and exactly zero below 2 ** -126."""
    x = minimum(maximum(x, -127.0), 126.0)
    whole = (x + _ROUNDER) - _ROUNDER
    fraction = x - whole
    series = fraction * _TAYLOR[0] + _TAYLOR[1]
    for coefficient in _TAYLOR[2:]:
        series = series * fraction + coefficient
    return series * power_of_two(whole)


@kernel
def normalise(team: Team, out: Any, x: Any, rows: Any, weight: Any, size: int, epsilon: float) -> None:
    """RMS norm of the given rows of `x`, into the first rows of `out`."""
    for task in shared(team, -(-len(rows) // _NORM_BAND)):
        for row in range(task * _NORM_BAND, min((task + 1) * _NORM_BAND, len(rows))):
            squares = zeros(1)
            for column in range(0, size, LANES):
                part = load(x, (rows[row], column))
                squares += part * part
            factor = 1 / math.sqrt(total(squares) / size + epsilon)
            for column in range(0, size, LANES):
                store(out, (row, column), load(x, (rows[row], column)) * factor * load(weight, (column,)))


@kernel
def project(team: Team, out: Any, x: Any, num_rows: int, matrix: Matrix, layer: int, add: bool) -> None:
    """`out = matrix(x)`, or `out += matrix(x)`."""
    num_tiles = matrix.bias.shape[1] // LANES
    for task in shared(team, -(-num_rows // _BAND) * num_tiles):
        band, tile = divmod(task, num_tiles)
        _multiply(band * _BAND, min((band + 1) * _BAND, num_rows), out, x, matrix, layer, tile, add)


@kernel
def project_gated(team: Team, out: Any, both: Any, x: Any, num_rows: int, matrix: Matrix, layer: int) -> None:
    """`out = silu(gate(x)) * up(x)`. Gate and up alternate by tile, in the matrix and in `both`."""
    num_pairs = matrix.bias.shape[1] // (2 * LANES)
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
    start: int, stop: int, out: Any, x: Any, matrix: Matrix, layer: int, tile: int, add: bool
) -> None:
    """One tile of outputs, for the rows from `start` to before `stop`."""
    index = layer * (matrix.bias.shape[1] // LANES) + tile
    first, last = matrix.first_outliers[index], matrix.first_outliers[index + 1]
    for offset in (0, LANES // 2):  # prefetch what is read after the product
        prefetch(address(matrix.scale, (layer, tile * LANES + offset)))
        prefetch(address(matrix.bias, (layer, tile * LANES + offset)))
        prefetch(address(matrix.outliers, (first, offset)))
    _multiply_rows(start, stop, out, x, matrix, layer, index, tile * LANES, add)
    for outlier in range(first, last):
        output, input_ = int(matrix.outliers[outlier, 0]), int(matrix.outliers[outlier, 1])
        for row in range(start, stop):
            out[row, output] += x[row, input_] * matrix.outliers[outlier, 2]


@over_rows
@kernel
def _multiply_rows(
    sums: Any, row: int, out: Any, x: Any, matrix: Matrix, layer: int, tile: int, column: int, add: bool
) -> Any:
    tiles = matrix.tiles
    upcoming = (address(tiles, (tile, 0, 0)) + _PREFETCH_BYTES, tiles.strides[1])
    sums = add_product(sums, x, (row, 0), tiles, tile, None, upcoming)
    sums = sums * load(matrix.scale, (layer, column)) + load(matrix.bias, (layer, column))
    if add:
        sums += load_rows(out, (row, column), sums)
    store(out, (row, column), sums)
    return height(sums)
