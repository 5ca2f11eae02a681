"""Forward passes over a compressed history: the first prefills the prompt, and later ones extend it."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from rehit.core.errors import ConfigError
from rehit.kv.compression.attention import attend, attend_and_tally, visibility
from rehit.kv.compression.base import Prompt, Quantiser, Selection
from rehit.kv.compression.decoder import Decoder
from rehit.kv.compression.history import History
from rehit.kv.compression.names import tokens_within
from rehit.kv.compression.prefill import Prefill

COMPACT_EVERY = 32  # New tokens are evicted and quantised in runs of this many; one by one costs too much.


class Compressor:
    """Runs a decoder, and applies a token selection and a quantiser to its KV cache."""

    def __init__(
        self, decoder: Decoder, selection: Selection | None = None, quantiser: Quantiser | None = None
    ) -> None:
        self.decoder, self.quantiser = decoder, quantiser
        self.selection = selection if selection is not None and selection.keep < 1 else None
        scorer = None if self.selection is None else self.selection.scorer
        chained = quantiser is not None and quantiser.chains_layers
        self._evicting_scorer = scorer if scorer is not None and scorer.rolls and not chained else None

    @property
    def nbytes(self) -> int:
        """Memory that all sequences share."""
        return 0 if self.quantiser is None else self.quantiser.nbytes

    def run(self, history: History, real: Tensor, positions: Tensor, **inputs: Any) -> Any:
        """The base model's output for new tokens [B, Q], of which those not `real` are padding."""
        step = self._extend if history.layers else self._prefill
        output = step(history, real, positions, inputs)
        history.count(real)
        if history.num_uncompacted >= COMPACT_EVERY:
            self._compact(history)
        return output

    def feed(self, history: History, token_ids: list[int]) -> Tensor:
        """The final hidden states [Q, d] of one sequence's next tokens."""
        ids = torch.tensor([token_ids], device=self.decoder.device)
        real = torch.ones_like(ids, dtype=torch.bool)
        return self.run(history, real, history.next_positions(real), input_ids=ids).last_hidden_state[0]

    @torch.no_grad()
    def predict(self, history: History, token_ids: list[int], last: int = 0) -> Tensor:
        """Log-probabilities of each token after the first, or of the `last` few. `history` is unchanged."""
        fork = history.fork()
        fork.num_uncompacted = -len(token_ids)  # The fork is discarded, so skip compaction.
        return self.decoder.logits(self.feed(fork, token_ids[:-1])[-last:]).log_softmax(-1)

    def _prompts(self, input_ids: Tensor | None, real: Tensor, positions: Tensor) -> list[Prompt]:
        if self.selection is None:
            return []
        if input_ids is None and (self.selection.scorer.needs_text or self.selection.scorer.rereads):
            raise ConfigError(
                "This method reads the prompt's tokens, so it needs input_ids, not inputs_embeds"
            )
        return [
            Prompt(
                [] if input_ids is None else input_ids[row][own].tolist(),
                self.decoder.spell,
                self.decoder,
                next_position=int(positions[row][own].max()) + 1,
            )
            for row, own in enumerate(real)
        ]

    def _prefill(self, history: History, real: Tensor, positions: Tensor, inputs: dict[str, Any]) -> Any:
        prompts = self._prompts(inputs.get("input_ids"), real, positions)
        prefill = Prefill(history, self.selection, self.quantiser, prompts, real, positions)
        valid = None if real.all() else real[:, None]

        def compress_layer(
            index: int, queries: Tensor, keys: Tensor, values: Tensor, scaling: float
        ) -> Tensor:
            with torch.no_grad():
                prefill.add(index, queries, keys, values, scaling)
            return attend(queries, keys, values, visibility(queries, keys, valid), scaling)

        watches = self.selection is not None and self.selection.budget.needs_similarity
        with ExitStack() as stack:
            cosines = stack.enter_context(self.decoder.watch_similarity()) if watches else []
            output = self.decoder.run(compress_layer, positions, **inputs)
        for row, prompt in enumerate(prompts):
            prompt.attention_similarity = [float(cosine[row][real[row]].mean()) for cosine in cosines]
        with torch.no_grad():
            prefill.finish()
        return output

    def _extend(self, history: History, real: Tensor, positions: Tensor, inputs: dict[str, Any]) -> Any:
        padding = None if real.all() else real
        new_notes, weights = positions, None
        if self._evicting_scorer is not None and self._evicting_scorer.tallies:
            new_notes = torch.zeros(real.shape, device=real.device)
            weights = self._evicting_scorer.tally_weights(real.sum(1)[:, None, None])

        def extend(index: int, queries: Tensor, keys: Tensor, values: Tensor, scaling: float) -> Tensor:
            cache = history.layers[index]
            cache.append(keys, values, padding)
            notes = None if cache.notes is None else cache.append_notes(new_notes)
            keys, values, valid = cache.read(self.quantiser)
            visible = visibility(queries, keys, valid)
            if weights is None or notes is None:
                return attend(queries, keys, values, visible, scaling)
            output, received = attend_and_tally(queries, keys, values, visible, padding, scaling)
            notes = torch.addcmul(notes * weights[0], received, weights[1])
            cache.notes = notes.flatten() if valid is None else notes[valid]
            return output

        history.num_uncompacted += real.shape[1]
        return self.decoder.run(extend, positions, **inputs)

    def _compact(self, history: History) -> None:
        """Evict and quantise the tokens added since the last compaction."""
        history.num_uncompacted = 0
        for cache in history.layers:
            if self._evicting_scorer is not None:
                valid = cache.mask()
                scores = cache.spread_notes(valid) if self._evicting_scorer.tallies else valid.float()
                counts = [tokens_within(row.shares[cache.index], row.num_tokens) for row in history.sequences]
                cache.evict(
                    self._evicting_scorer.choose(
                        scores, torch.tensor(counts, device=valid.device)[:, None], valid
                    )
                )
            if self.quantiser is not None:
                cache.quantise(self.quantiser)


def mean_kl(truth: Tensor, predicted: Tensor) -> float:
    """The mean divergence, in nats, between two results of `predict`."""
    return float((truth.exp() * (truth - predicted)).sum(-1).mean())
