"""The one product that weights, keys and values all go through: a few rows times a tile.

A tile is a matrix 32 numbers wide. Each of its lines is read once for all the rows.
"""

from typing import Any

from rehit.engine.kernels.memory import load_column, load_two, prefetch, prefetch_once
from rehit.engine.kernels.target import BLOCK_ROWS, HAS_AVX512, Kernel, inlined
from rehit.engine.kernels.vector import height, zeros

# Short blocks stall on the previous addition, so they sum odd and even lines separately.
_SHORT_BLOCK = 3 if HAS_AVX512 else 1
_TALLEST, _TALL, _MIDDLE, _SHORT, _SINGLE = (BLOCK_ROWS[:1] * 2 + BLOCK_ROWS)[-5:]


@inlined
def add_product(sums: Any, x: Any, corner: Any, tiles: Any, tile: int, ranges: Any, upcoming: Any) -> Any:
    """`sums + x[row:, column:] @ tiles[tile]`, where `corner` is (row, column).

    `ranges` is None, or holds the scale and the minimum of each line's codes.
    `upcoming` is an address and a count of bytes per line: memory to fetch meanwhile.
    """
    row, column = corner
    ahead, line_bytes = upcoming
    odd_sums = zeros(sums)
    for line in range(0, tiles.shape[1], 2):
        _fetch(ahead + line * line_bytes, sums)
        _fetch(ahead + (line + 1) * line_bytes, sums)
        even_line, odd_line = load_two(tiles, (tile, line, 0))
        sums += load_column(x, (row, column + line), sums) * _restored(even_line, line, ranges)
        odd = load_column(x, (row, column + line + 1), sums) * _restored(odd_line, line + 1, ranges)
        if height(sums) <= _SHORT_BLOCK:
            odd_sums += odd
        else:
            sums += odd
    return sums + odd_sums if height(sums) <= _SHORT_BLOCK else sums


@inlined
def _fetch(address: int, sums: Any) -> None:
    if height(sums) == 1:  # with one row, each tile is read only once
        prefetch_once(address)
    else:
        prefetch(address)


@inlined
def _restored(numbers: Any, line: int, ranges: Any) -> Any:
    if ranges is None:
        return numbers
    return numbers * load_column(ranges, (0, line), numbers) + load_column(ranges, (1, line), numbers)


def over_rows(block: Kernel) -> Kernel:
    """Turns `block(zeros, row, *arguments)` into `kernel(start, stop, *arguments)`, for those rows."""

    def cover(row: int, stop: int, *arguments: Any) -> None:
        while row < stop:
            left = stop - row
            if left >= _TALLEST:
                row += block(zeros(_TALLEST), row, *arguments)
            elif left >= _TALL:
                row += block(zeros(_TALL), row, *arguments)
            elif left >= _MIDDLE:
                row += block(zeros(_MIDDLE), row, *arguments)
            elif left >= _SHORT:
                row += block(zeros(_SHORT), row, *arguments)
            else:
                row += block(zeros(_SINGLE), row, *arguments)

    return inlined(cover)
