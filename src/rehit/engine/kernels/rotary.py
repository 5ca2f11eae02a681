"""Rotates fresh queries and keys to their positions, and writes keys and values into their pages."""

import math
from typing import Any, NamedTuple

from rehit.engine.kernels.attention import KEYS, VALUES, Bands, Pages, Work, first_tile
from rehit.engine.kernels.dense import LOG2_E
from rehit.engine.kernels.memory import load, store, store_column
from rehit.engine.kernels.target import kernel
from rehit.engine.kernels.team import Team, shared
from rehit.engine.kernels.vector import LANES


class Rotary(NamedTuple):
    cos: Any  # [token, half a head]
    sin: Any
    norms: Any  # [layer, queries or keys, channel], with no layers in a model that does not norm its heads
    epsilon: float
    queries: Any  # [layer, token, head, channel]: gets a copy of the rotated queries unless it is empty


@kernel
def rotate_and_store(
    team: Team, qkv: Any, rotary: Rotary, work: Work, bands: Bands, pages: Pages, layer: int
) -> None:
    """A row of `qkv` holds every query head, then the key heads, then the value heads."""
    (num_heads, _, width), group = work.queries.shape, work.group
    scale = LOG2_E / math.sqrt(2 * rotary.cos.shape[1])
    for task in shared(team, num_heads * len(bands.tokens)):
        head, band = divmod(task, len(bands.tokens))
        sequence, first_token, end_token = bands.tokens[band]
        for token in range(first_token, end_token):
            for member in range(group):
                query = (head * group + member) * width
                _rotate(qkv[token, query:], rotary, token, layer, False)
                if len(rotary.queries):
                    kept = rotary.queries[layer, token, head * group + member]
                    for channel in range(len(kept)):
                        kept[channel] = qkv[token, query + channel]
                for channel in range(0, width, LANES):
                    scaled = load(qkv, (token, query + channel)) * scale
                    store(work.queries, (head, token * group + member, channel), scaled)

            key = (num_heads * group + head) * width
            value = key + num_heads * width
            _rotate(qkv[token, key:], rotary, token, layer, True)
            page, place = divmod(bands.places[token], LANES)
            page_start = bands.tables[sequence, page] * pages.tiles_per_page
            keys = page_start + first_tile(pages, num_heads, layer, head, KEYS)
            values = page_start + first_tile(pages, num_heads, layer, head, VALUES)
            for tile in range(pages.tiles_per_head):
                store_column(pages.exact, (keys + tile, 0, place), load(qkv, (token, key + tile * LANES)))
                store(pages.exact, (values + tile, place, 0), load(qkv, (token, value + tile * LANES)))


@kernel
def _rotate(head: Any, rotary: Rotary, token: int, layer: int, is_key: bool) -> None:
    cos, sin = rotary.cos[token], rotary.sin[token]
    half = len(cos)
    if len(rotary.norms):
        squares = 0.0
        for channel in range(2 * half):
            squares += head[channel] * head[channel]
        factor = 1 / math.sqrt(squares / (2 * half) + rotary.epsilon)
        for channel in range(2 * half):
            head[channel] *= factor * rotary.norms[layer, int(is_key), channel]
    second = head[half:]
    for channel in range(half):
        x, y = head[channel], second[channel]
        head[channel] = x * cos[channel] - y * sin[channel]
        second[channel] = y * cos[channel] + x * sin[channel]
