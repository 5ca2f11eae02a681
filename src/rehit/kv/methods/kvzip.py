"""KVzip (arXiv 2505.23416): keep what the model needs to repeat the context.

The context is fed a second time, after an instruction to repeat it, and a token scores the most attention
that it then gets. That depends on no question, so the result serves many. All layers and heads compete
for one budget. It costs two to three prefills.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from rehit.kv.compression.attention import attend, causal_mask
from rehit.kv.compression.base import Budget, Layer, Prompt, Scorer
from rehit.kv.compression.names import NUM_SINKS

_CUE_TOKENS = 8


class _AcrossHeads(Budget):
    ragged = True

    def counts(self, prompt: Prompt, priorities: Tensor, mean: int) -> Tensor:
        num_layers, num_heads, length = priorities.shape
        best = priorities.flatten().topk(mean * num_layers * num_heads, sorted=False).indices
        return (best // length).bincount(minlength=num_layers * num_heads).view(num_layers, num_heads)


@dataclass(frozen=True)
class KVzip(Scorer):
    chunk_tokens: int = 2048
    window: int = 8

    budget = _AcrossHeads()
    rereads = True

    def score(self, prompt: Prompt, layer: Layer) -> Tensor:
        return prompt.once(self, lambda: self._score_layers(prompt))[layer.index]

    def num_recent(self, count: Tensor) -> Tensor:
        return count.clamp(max=self.window)

    def _score_layers(self, prompt: Prompt) -> list[Tensor]:
        assert prompt.decoder is not None
        size = min(self.chunk_tokens, prompt.decoder.max_positions // 2)
        chunks = [
            self._reread(prompt, start, start + size) for start in range(0, len(prompt.token_ids), size)
        ]
        return [torch.cat(scores, dim=-1) for scores in zip(*chunks, strict=True)]

    def _reread(self, prompt: Prompt, start: int, stop: int) -> list[Tensor]:
        """Each layer's scores [G, stop - start] for one chunk of the context."""
        decoder, chunk = prompt.decoder, prompt.token_ids[start:stop]
        assert decoder is not None
        instruction = "\n\nRepeat the previous context exactly."
        cue = prompt.token_ids[max(start - _CUE_TOKENS, 0) : start]
        if cue and decoder.has_tokenizer:
            instruction = f"{instruction[:-1]}, starting with {''.join(decoder.spell(cue))}"
        repeat = decoder.encode(instruction + decoder.chat_frame()[1]) if decoder.has_tokenizer else []
        repeat = (repeat + cue + chunk)[-decoder.max_positions :]
        # Where the model has no positions left, the repeat takes the last ones.
        first = min(prompt.next_position, decoder.max_positions - len(repeat))
        positions = torch.arange(first, first + len(repeat), device=decoder.device)
        visible = causal_mask(len(repeat), len(prompt.token_ids) + len(repeat), decoder.device)
        num_sinks = min(start, NUM_SINKS)
        scores = []

        def attend_and_score(
            index: int, queries: Tensor, keys: Tensor, values: Tensor, scaling: float
        ) -> Tensor:
            context = prompt.layers[index]
            rivals = torch.cat([context.keys[:, :num_sinks], context.keys[:, start:stop], keys[0]], dim=1)
            blocks = Layer(index, queries[0], rivals, rivals, scaling).attention(len(repeat))
            peaks = [weights[..., num_sinks : num_sinks + len(chunk)].amax(1) for weights in blocks]
            scores.append(torch.stack(peaks).amax(0).float())
            keys, values = (
                torch.cat([context.keys[None], keys], 2),
                torch.cat([context.values[None], values], 2),
            )
            return attend(queries, keys, values, visible, scaling)

        decoder.run(
            attend_and_score, positions[None], input_ids=torch.tensor([repeat], device=decoder.device)
        )
        return scores
