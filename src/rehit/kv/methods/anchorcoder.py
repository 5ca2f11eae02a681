"""AnchorCoder (arXiv 2411.06680): a model fine-tuned to sum up each line of code in one anchor token.

An anchor with a learned embedding is inserted after every line end. In compressed layers a token sees the
sinks, earlier anchors and its own line, so finished lines can be dropped. Each head's copy of an anchor's
key takes the position of a different token of its line. A few layers stay whole, and the deeper compressed
layers also read the first of those. LoRA on the attention projections learns the rest.

Three departures from the paper shorten training: tokens also see a recent window, an anchor takes no
position of its own, and attention to the early layer goes through a gate that starts at zero.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rehit.core.errors import ConfigError
from rehit.kv.compression.attention import attend, causal_mask, visibility
from rehit.kv.compression.compressor import COMPACT_EVERY, Compressor
from rehit.kv.compression.decoder import Decoder
from rehit.kv.compression.history import History
from rehit.kv.compression.layer import LayerCache
from rehit.kv.compression.names import NUM_SINKS

_FOREVER = torch.iinfo(torch.int32).max


class AnchorAdapter(torch.nn.Module):
    """The trained part: the anchor embedding, the gates and LoRA. The model's weights are unchanged."""

    def __init__(self, decoder: Decoder, rank: int, window: int, whole_layers: list[int]) -> None:
        super().__init__()
        self.rank, self.window, self.whole_layers = rank, window, sorted(whole_layers)
        line_end = decoder.base.get_input_embeddings().weight[decoder.encode("\n")[-1]]
        self.embedding = torch.nn.Parameter(line_end.detach().float().cpu().clone())
        self.gates = torch.nn.Parameter(torch.zeros(decoder.num_layers, decoder.num_heads, 1, 1))
        self.down, self.up = torch.nn.ParameterDict(), torch.nn.ParameterDict()
        self._projections = decoder.projections()
        random = torch.Generator().manual_seed(0)
        for name, (_, inputs, outputs) in self._projections.items():
            self.down[name] = torch.randn(inputs, rank, generator=random) / inputs**0.5
            self.up[name] = torch.zeros(rank, outputs)
        self.to(decoder.device)

    @contextmanager
    def applied(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for name, (module, _, _) in self._projections.items():
                hooks.enter_context(module.register_forward_hook(partial(self._add_lora, name)))
            yield

    def _add_lora(self, name: str, _: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        return output + inputs[0] @ self.down[name].to(output) @ self.up[name].to(output)


class _Columns(NamedTuple):
    """New tokens with their anchors inserted, [B, C] each."""

    source: Tensor  # the caller's column; for an anchor, that of its line end
    is_token: Tensor
    is_anchor: Tensor
    ordinal: Tensor  # tokens before it in its sequence
    line_start: Tensor


class AnchoredCompressor(Compressor):
    """Runs a decoder with an anchor after each line, and evicts finished lines."""

    def __init__(self, decoder: Decoder, adapter: AnchorAdapter) -> None:
        super().__init__(decoder)
        self.adapter = adapter

    def run(self, history: History, real: Tensor, positions: Tensor, **inputs: Any) -> Any:
        if "input_ids" not in inputs:
            raise ConfigError("Anchors follow line ends, so they need input_ids, not inputs_embeds")
        ids = inputs.pop("input_ids")
        ends = torch.tensor(["\n" in text for text in self.decoder.spell(ids.flatten().tolist())])
        ends = ends.view(ids.shape).to(ids.device) & real
        places, columns = _insert_anchors(history, real, ends)
        embeddings = self.decoder.base.get_input_embeddings()(ids.gather(1, columns.source))
        embeddings = torch.where(
            columns.is_anchor[..., None], self.adapter.embedding.to(embeddings), embeddings
        )

        history.num_uncompacted += real.shape[1] if history.layers else COMPACT_EVERY
        with self.adapter.applied():
            attention = partial(self._attend, history, columns, [])
            output = self.decoder.run(
                attention, positions.gather(1, columns.source), inputs_embeds=embeddings
            )
        output.last_hidden_state = output.last_hidden_state.take_along_dim(places[..., None], dim=1)

        history.count(real)
        starts = torch.where(columns.is_anchor, columns.ordinal + 1, columns.line_start).amax(1).tolist()
        history.sequences = [
            replace(row, line_start=at) for row, at in zip(history.sequences, starts, strict=True)
        ]
        if history.num_uncompacted >= COMPACT_EVERY:
            self._compact(history)
        return output

    def _attend(
        self,
        history: History,
        columns: _Columns,
        early: list[Any],
        index: int,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        scaling: float,
    ) -> Tensor:
        is_whole, is_first = index in self.adapter.whole_layers, index == len(history.layers)
        held = columns.is_token if is_whole else columns.is_token | columns.is_anchor
        if not is_whole:
            keys = self.decoder.rotate(keys, self._anchor_shifts(columns))
        lasts = columns.is_anchor | (columns.ordinal < NUM_SINKS)
        notes = columns.ordinal.masked_fill(lasts, _FOREVER).int()
        if is_first:  # Attention reads the new tensors, not the cache, so that training has gradients.
            valid, notes = held[:, None], notes[:, None]
            cache = LayerCache.of(index, keys, values, valid.expand(keys.shape[:3]))
            cache.notes = None if is_whole else notes.expand(keys.shape[:3])[valid.expand(keys.shape[:3])]
            history.layers.append(cache)
        else:
            cache = history.layers[index]
            cache.append(keys, values, held)
            notes = notes if is_whole else cache.append_notes(notes)[:, :1]
            keys, values, _ = cache.read(None)
            valid = cache.mask()[:, :1]
        if is_whole:
            visible = visibility(queries, keys, valid)
            early[:] = early or [keys, values, visible]
            return attend(queries, keys, values, visible, scaling)

        horizon = self._horizon(columns.ordinal, columns.line_start)
        visible = valid[:, :, None] & (notes[:, :, None] >= horizon[:, None, :, None])
        visible &= causal_mask(queries.shape[2], keys.shape[2], keys.device)
        output = attend(queries, keys, values, visible, scaling)
        if early and index >= self.decoder.num_layers // 2:
            from_early = attend(queries, early[0], early[1], early[2], scaling)
            output = output + self.adapter.gates[index].to(output) * from_early
        return output

    def _anchor_shifts(self, columns: _Columns) -> Tensor:
        """How far back [B, G, C] each head moves a key: the heads spread an anchor over its line."""
        heads = torch.arange(self.decoder.num_kv_heads, device=columns.ordinal.device)[:, None]
        lengths = (columns.ordinal - columns.line_start) * columns.is_anchor
        return -(lengths[:, None] * heads // self.decoder.num_kv_heads)

    def _horizon(self, ordinal: Tensor, line_start: Tensor) -> Tensor:
        """The oldest ordinary token that a token sees in a compressed layer."""
        return torch.minimum(line_start, ordinal - self.adapter.window)

    def _compact(self, history: History) -> None:
        history.num_uncompacted = 0
        ordinals = torch.tensor([[row.num_tokens, row.line_start] for row in history.sequences])
        horizon = self._horizon(*ordinals.unbind(1))[:, None, None]
        for cache in history.layers:
            if cache.notes is not None:
                cache.evict(cache.spread_notes(cache.mask()) >= horizon.to(cache.notes.device))


def _insert_anchors(history: History, real: Tensor, ends: Tensor) -> tuple[Tensor, _Columns]:
    """Each input token's column [B, Q] once anchors are inserted, and the layout of all columns."""
    places = torch.arange(real.shape[1], device=real.device) + ends.cumsum(1) - ends.long()
    empty = real.new_zeros(len(real), real.shape[1] + int(ends.sum(1).max()))
    source = empty.scatter(1, places, True).cumsum(1) - 1
    ordinal = history.next_positions(real)
    opened = torch.tensor([[row.line_start] for row in history.sequences], device=real.device)
    line_start = torch.cat([opened, ((ordinal + 1) * ends)[:, :-1]], dim=1).cummax(1).values
    is_token, is_anchor = empty.scatter(1, places, real), empty.scatter(1, places, ends).roll(1, dims=1)
    return places, _Columns(
        source, is_token, is_anchor, ordinal.gather(1, source), line_start.gather(1, source)
    )
