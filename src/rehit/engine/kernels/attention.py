"""Attention straight from pages, 16-bit or quantised, with a running softmax.

A task is a band of one sequence's queries, one KV head and a run of pages. The query heads that share
that KV head are rows of the same product, so a page is read once for all of them. With few KV heads for the
threads, pages are dealt out among several parts, which `merge` joins.

A page's part and span depend only on its index, and a key that a query may not see adds exactly zero.
So a token's result is the same to the last bit, whichever tokens share its band.
"""

from typing import Any, NamedTuple

from rehit.engine.kernels.dense import exp2
from rehit.engine.kernels.memory import address, load, load_rows, store
from rehit.engine.kernels.target import inlined, kernel
from rehit.engine.kernels.team import Team, shared
from rehit.engine.kernels.tiles import add_product, over_rows
from rehit.engine.kernels.vector import LANES, height, keep_lanes, largest, maximum, total, zeros

SPAN = 8  # pages scored at a time
KEYS, VALUES = 0, 1

_PAGES_AHEAD = 2  # to prefetch
_HIDDEN = -3e38  # the score of a key that may not be seen
_FLOOR = -1e30  # where a running maximum starts: far above _HIDDEN, far below any score


class Pages(NamedTuple):
    """The pool as 32 × 32 tiles, in the order of engine/pages/layout.py."""

    exact: Any  # [tile, line, 32]
    codes: Any  # the same for packed pages, or None
    ranges: Any  # [tile, scale or minimum, line]
    tiles_per_page: int
    tiles_per_head: int  # of keys, and as many of values


class Bands(NamedTuple):
    tokens: Any  # [band, (its sequence, first token, end)]; tokens count through the whole batch
    places: Any  # [token]: its index among what its sequence has stored; they rise within a band
    tables: Any  # [sequence, page]: slots
    num_parts: int


class Work(NamedTuple):
    """Attention's scratch memory. There is one row per token and query head of a KV head."""

    queries: Any  # [KV head, row, channel], scaled so that scores are powers of two
    sums: Any  # [KV head, part × row, channel]: values, weighted
    weights: Any  # [KV head, part × row, (the highest score, the sum of the weights)]
    scores: Any  # [thread, row of a band, token of a span]
    ranges: Any  # [thread, scale or minimum, line]
    group: int  # query heads to a KV head


@inlined
def first_tile(pages: Pages, num_heads: int, layer: int, head: int, side: int) -> int:
    """Where in a page a KV head's keys or values begin."""
    return ((layer * num_heads + head) * 2 + side) * pages.tiles_per_head


@kernel
def attend(team: Team, work: Work, bands: Bands, pages: Pages, layer: int, window: int) -> None:
    num_heads, num_bands, group = len(work.queries), len(bands.tokens), work.group
    scores, ranges = work.scores[team.thread], work.ranges[team.thread]
    for task in shared(team, num_heads * num_bands * bands.num_parts):
        rest, part = divmod(task, bands.num_parts)
        head, band = divmod(rest, num_bands)
        sequence, first_token, end_token = bands.tokens[band]
        num_rows, first_place = (end_token - first_token) * group, bands.places[first_token]
        first_row = (part * len(bands.places) + first_token) * group
        queries = work.queries[head, first_token * group :]
        sums, weights = work.sums[head, first_row:], work.weights[head, first_row:]
        for row in range(num_rows):
            weights[row, 0], weights[row, 1] = _FLOOR, 0
            for channel in range(0, pages.tiles_per_head * LANES, LANES):
                store(sums, (row, channel), zeros(1))

        stride = bands.num_parts
        oldest = max(first_place + 1 - window, 0) // (LANES * SPAN * stride) * SPAN * stride
        stop = bands.places[end_token - 1] // LANES + 1
        keys = first_tile(pages, num_heads, layer, head, KEYS)
        for page in range(oldest + part, stop, SPAN * stride):
            slots = bands.tables[sequence, page:stop:stride]
            _multiply(0, num_rows, scores, queries, pages, slots, keys, KEYS, ranges)
            for row in range(num_rows):
                end = bands.places[first_token + row // group] + 1 - page * LANES
                _weigh(scores, sums, weights, row, min(len(slots), SPAN), stride, end - window, end)
            _multiply(0, num_rows, sums, scores, pages, slots, keys, VALUES, ranges)


@inlined
def _weigh(
    scores: Any, sums: Any, weights: Any, row: int, num_pages: int, stride: int, start: int, end: int
) -> None:
    """Turn a row's scores into weights, zero outside `start:end`, and bring its sums to the same scale."""
    highest = zeros(1) + weights[row, 0]
    for column in range(0, num_pages * LANES, LANES):
        page, place = load(scores, (row, column)), column * stride
        if place < start or place + LANES > end:
            page = keep_lanes(page, start - place, end - place, _HIDDEN)
            store(scores, (row, column), page)
        highest = maximum(highest, page)
    top = largest(highest)
    weight = zeros(1)
    for column in range(0, num_pages * LANES, LANES):
        page = exp2(load(scores, (row, column)) - top)
        store(scores, (row, column), page)
        weight += page
    if top > weights[row, 0]:
        shrink = exp2(zeros(1) + (weights[row, 0] - top))
        for channel in range(0, sums.shape[1], LANES):
            store(sums, (row, channel), load(sums, (row, channel)) * shrink)
        weights[row, 0] = top
        weights[row, 1] *= largest(shrink)
    weights[row, 1] += total(weight)


@over_rows((12, 8, 3, 2, 1), may_overrun=False)
@kernel
def _multiply(
    empty: Any, row: int, out: Any, x: Any, pages: Pages, slots: Any, keys: int, side: int, ranges: Any
) -> Any:
    """`scores = queries @ keys`, or `sums += weights @ values`, over the first span of `slots`."""
    num_pages, per_head = min(len(slots), SPAN), pages.tiles_per_head
    num_outputs, num_inputs = (num_pages, per_head) if side == KEYS else (per_head, num_pages)
    for output in range(num_outputs):
        sums = empty if side == KEYS else load_rows(out, (row, output * LANES), empty)
        for input_ in range(num_inputs):
            page, tile = (output, keys + input_) if side == KEYS else (input_, keys + output)
            later_page, later_side = page + _PAGES_AHEAD, side
            if later_page >= num_pages:  # this span's values follow its keys, and then come the next keys
                later_page, later_side = min(later_page - num_pages + side * SPAN, len(slots) - 1), 1 - side
            here, later = (
                (slots[page], tile + side * per_head),
                (slots[later_page], tile + later_side * per_head),
            )
            sums = _add_tile(sums, x, (row, input_ * LANES), pages, pages.codes, here, later, ranges)
        store(out, (row, output * LANES), sums)
    return height(empty)


@inlined
def _add_tile(
    sums: Any, x: Any, corner: Any, pages: Pages, codes: Any, here: Any, later: Any, ranges: Any
) -> Any:
    """`here` and `later` are a slot and a tile in it. Packed pages have negative slots."""
    (slot, tile), (later_slot, later_tile), per_page = here, later, pages.tiles_per_page
    if codes is not None:  # noqa: SIM102 - numba drops a branch only when it tests None alone
        if slot < 0:
            tile += ~slot * per_page
            store(ranges, (0, 0), load_rows(pages.ranges, (tile, 0, 0), zeros(2)))
            upcoming = (
                address(codes, (~later_slot * per_page + later_tile, 0, 0)),
                codes.strides[0] // LANES,
            )
            return add_product(sums, x, corner, codes, tile, ranges, upcoming)
    upcoming = (address(pages.exact, (later_slot * per_page + later_tile, 0, 0)), 2 * LANES)
    return add_product(sums, x, corner, pages.exact, slot * per_page + tile, None, upcoming)


@kernel
def merge(team: Team, out: Any, work: Work, bands: Bands) -> None:
    """Join the parts and divide by the weights, into `out[token, query head × channel]`."""
    (num_heads, _, width), group = work.queries.shape, work.group
    stride = len(bands.places) * group
    for task in shared(team, num_heads * len(bands.tokens)):
        head, band = divmod(task, len(bands.tokens))
        for row in range(bands.tokens[band, 1] * group, bands.tokens[band, 2] * group):
            parts = range(row, bands.num_parts * stride, stride)
            top = zeros(1) + _FLOOR
            for part in parts:
                top = maximum(top, work.weights[head, part, 0])
            token, member = divmod(row, group)
            for channel in range(0, width, LANES):
                sums, weight = zeros(1), zeros(1)
                for part in parts:
                    share = exp2(work.weights[head, part, 0] - top)
                    sums += share * load(work.sums, (head, part, channel))
                    weight += share * work.weights[head, part, 1]
                store(out, (token, (head * group + member) * width + channel), sums / weight)
