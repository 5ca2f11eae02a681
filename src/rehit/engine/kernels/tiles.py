"""Works on a few rows at a time, as many as have room for their sums in registers."""

from typing import Any

from rehit.engine.kernels.memory import load, load_column, prefetch, prefetch_once
from rehit.engine.kernels.target import HAS_AVX512, Kernel, inlined
from rehit.engine.kernels.vector import LANES, height, zeros

TALLEST = 12 if HAS_AVX512 else 3


@inlined
def add_product(sums: Any, x: Any, corner: Any, tiles: Any, tile: int, ranges: Any, upcoming: Any) -> Any:
    """`sums + x[row:, column:] @ tiles[tile]`, for a tile of keys or values. `corner` is (row, column).

    `ranges` is None, or holds the scale and the minimum of each line's codes.
    `upcoming` is an address and a count of bytes per line: memory to fetch meanwhile.
    """
    row, column = corner
    ahead, line_bytes = upcoming
    for line in range(LANES):
        if height(sums) <= 3:  # so few rows read each tile only once
            prefetch_once(ahead + line * line_bytes)
        else:
            prefetch(ahead + line * line_bytes)
        numbers = load(tiles, (tile, line, 0))
        if ranges is not None:
            numbers = numbers * load_column(ranges, (0, line), numbers) + load_column(
                ranges, (1, line), numbers
            )
        sums += load_column(x, (row, column + line), sums) * numbers
    return sums


def over_rows(heights: tuple[int, int, int, int, int], may_overrun: bool) -> Kernel:
    """Turns `block(zeros, row, *arguments)` into `kernel(start, stop, *arguments)`, for those rows.

    `heights` are those of the blocks, falling to 1. With `may_overrun`, the last block may pass `stop`.
    """
    first, second, third, fourth, fifth = (min(each, TALLEST) for each in heights)
    least = (second + 1, third + 1, fourth + 1, fifth + 1) if may_overrun else (first, second, third, fourth)

    def decorate(block: Kernel) -> Kernel:
        def cover(row: int, stop: int, *arguments: Any) -> None:
            while row < stop:
                left = stop - row
                if left >= least[0]:
                    row += block(zeros(first), row, *arguments)
                elif left >= least[1]:
                    row += block(zeros(second), row, *arguments)
                elif left >= least[2]:
                    row += block(zeros(third), row, *arguments)
                elif left >= least[3]:
                    row += block(zeros(fourth), row, *arguments)
                else:
                    row += block(zeros(fifth), row, *arguments)

        return inlined(cover)

    return decorate
