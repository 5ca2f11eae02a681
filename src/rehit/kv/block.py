"""`rehit.kv.compress`: a block inside which a transformers model uses a compressed cache."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import wraps
from typing import Any, Self

from rehit.core.errors import ConfigError, InputError
from rehit.core.extras import needs_extra

with needs_extra("torch", "KV compression"):
    import torch
    from torch import Tensor
    from transformers import DynamicCache

from rehit.kv.compression.compressor import Compressor
from rehit.kv.compression.context import PrefilledContext
from rehit.kv.compression.decoder import Decoder
from rehit.kv.compression.history import History, HistoryLayer, SequenceState, held_bytes
from rehit.kv.factory import assemble
from rehit.kv.patching import replaced


def compress(
    model: Any,
    method: str | Sequence[str],
    *,
    keep: float | None = None,
    tokenizer: Any = None,
    predictors: str | os.PathLike[str] | None = None,
    adapter: str | os.PathLike[str] | None = None,
) -> Compression:
    """Make `model` use a lossy, smaller KV cache inside a `with` block.

        with rehit.kv.compress(model, ["kvzip", "int4"], keep=0.3) as kv:
            kv.prefill(context_ids)
            model.generate(question_ids)
        kv.nbytes

    `method` is one name or a list with at most one of each kind: a scorer (streaming, h2o, snapkv, kvzip,
    stopwords, anchor), a per-layer budget (xkv, squeeze), merge, and a quantiser (int8, int4, aqua).
    `keep` is the share of the cache that selection keeps, 0.3 by default; a quantiser then shrinks that.
    `tokenizer` defaults to the model's own. `predictors` is a file from `rehit kv calibrate`, for aqua;
    `adapter` is one from `rehit kv finetune`, for anchor.
    """
    compressor = assemble(Decoder(model, tokenizer), method, keep, predictors, adapter)
    return Compression(compressor, label=repr((id(model), method, keep, predictors, adapter)))


class Compression:
    """The context manager that `compress` returns.

    A model can be in one block at a time, and only one thread may use the block.
    """

    def __init__(self, compressor: Compressor, label: str) -> None:
        self._compressor, self._decoder, self._label = compressor, compressor.decoder, label
        self._context: PrefilledContext | None = None
        self._latest: History | None = None
        self._final_nbytes = 0
        self._patches = ExitStack()
        self._signature = inspect.signature(self._decoder.plain_forward)
        self._cache_name = "cache" if "cache" in self._signature.parameters else "past_key_values"

    @property
    def nbytes(self) -> int:
        """Bytes held for the latest batch and the prefilled context. It keeps its value after the block."""
        held = [history for history in (self._latest, self._context and self._context.history) if history]
        return held_bytes(held) + self._compressor.nbytes if held else self._final_nbytes

    def __enter__(self) -> Self:
        base, model = self._decoder.base, self._decoder.model
        if isinstance(getattr(base.forward, "__self__", None), Compression):
            raise ConfigError("The model is in a compress block already. To combine methods, pass a list")
        self._decoder.plain_forward = base.forward
        self._patches.enter_context(replaced(base, "forward", self._forward))
        if hasattr(model, "generate"):
            self._patches.enter_context(replaced(model, "generate", _without_chunks(model)))
        return self

    def __exit__(self, *error: object) -> None:
        self._patches.close()
        self._final_nbytes = self.nbytes
        self._context = self._latest = None

    def prefill(self, input_ids: Tensor | Sequence[int], attention_mask: Tensor | None = None) -> None:
        """Compress a context before any question is known.

        Every later prompt in the block follows it, and none changes it. A prompt may be the question alone,
        or the context's ids and then the question; the context is not computed again, and gets no logits.
        """
        try:
            ids = torch.atleast_2d(torch.as_tensor(input_ids, device=self._decoder.device))
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"prefill takes token ids, not {type(input_ids).__name__}: {error}") from error
        if ids.ndim != 2 or not ids.numel() or ids.is_floating_point():
            raise InputError("prefill takes token ids, at least one, as [tokens] or [batch, tokens]")
        real = _real_columns(attention_mask, ids)
        self._context = self._latest = None
        history = History(self._label, [SequenceState()] * len(ids))
        with torch.no_grad():
            self._run(history, real, history.next_positions(real), {"input_ids": ids})
        self._context = PrefilledContext(history, [row[own] for row, own in zip(ids, real, strict=True)])

    def _forward(self, *args: Any, **inputs: Any) -> Any:
        """Replaces the base model's `forward` inside the block."""
        inputs |= zip(self._signature.parameters, args, strict=False)
        cache, old_style_cache = inputs.pop("cache", None), inputs.pop("past_key_values", None)
        cache = old_style_cache if cache is None else cache
        mask, positions = inputs.pop("attention_mask", None), inputs.pop("position_ids", None)
        use_cache, return_dict = inputs.pop("use_cache", None), inputs.pop("return_dict", None)
        inputs.pop("cache_position", None)
        inputs = {name: value for name, value in inputs.items() if value is not None}
        tokens = inputs.get("input_ids", inputs.get("inputs_embeds"))
        if tokens is None:
            raise InputError("The model was given neither input_ids nor inputs_embeds")
        real = _real_columns(mask, tokens)
        num_columns = real.shape[1]

        history = self._history_in(cache)
        if history is None and self._context is not None:
            history, real = self._context.follow(inputs.get("input_ids"), real)
            start = int(real.any(0).int().argmax())
            real = real[:, start:]
            inputs |= {name: inputs[name][:, start:] for name in _PER_TOKEN if name in inputs}
        elif history is None:
            history = History(self._label, [SequenceState()] * len(real))
        if history.follows_context:
            positions = history.next_positions(real)
        elif positions is None:
            positions = torch.arange(num_columns, device=real.device)[None] + history.num_columns

        self._latest = history
        output = self._run(history, real, positions.expand(real.shape), inputs)
        history.num_columns += num_columns
        if cache is not None or use_cache is not False:
            # The caller's own object is filled, since a hand-written loop may pass it again.
            cache = DynamicCache() if cache is None else cache
            cache.layers = [HistoryLayer(history)]
            output = type(output)(**{**output, self._cache_name: cache})
        return output.to_tuple() if return_dict is False else output

    def _run(self, history: History, real: Tensor, positions: Tensor, inputs: dict[str, Any]) -> Any:
        if len(real) != len(history.sequences):
            raise InputError(
                f"The cache holds {len(history.sequences)} sequences, but {len(real)} were given"
            )
        if not history.layers and not real.any(1).all():
            raise InputError("A prompt in the batch is all padding")
        window = self._decoder.sliding_window
        if window is not None and int(positions.max()) >= window:
            raise InputError(f"Compression does not go past this model's sliding window of {window} tokens")
        return self._compressor.run(history, real, positions, **inputs)

    def _history_in(self, cache: Any) -> History | None:
        """The history that a cache carries, or None if a new sequence begins."""
        if cache is None:
            return None
        if type(cache) is not DynamicCache:
            raise ConfigError(
                f"Inside a compress block the cache is a DynamicCache, not {type(cache).__name__}"
            )
        if not cache.get_seq_length():
            return None
        layer = cache.layers[0]
        if not isinstance(layer, HistoryLayer) or layer.history.label != self._label:
            raise ConfigError(
                "This cache was filled by another model or with other settings: start a new one"
            )
        return layer.history


_PER_TOKEN = ("input_ids", "inputs_embeds", "token_type_ids")


def _without_chunks(model: Any) -> Callable[..., Any]:
    """A `generate` that reads the prompt in one pass. Later chunks would count as new tokens, and be kept."""
    plain = model.generate

    @wraps(plain)
    def generate(*args: Any, **kwargs: Any) -> Any:
        configs = model.generation_config, kwargs.get("generation_config"), *args[1:2]
        if "prefill_chunk_size" in kwargs or any(
            getattr(each, "prefill_chunk_size", None) for each in configs
        ):
            kwargs["prefill_chunk_size"] = None
        return plain(*args, **kwargs)

    return generate


def _real_columns(attention_mask: Tensor | None, tokens: Tensor) -> Tensor:
    """Which of the new `tokens` [B, Q, …] are not padding. The mask may cover earlier tokens too."""
    if attention_mask is None:
        return torch.ones(tokens.shape[:2], dtype=torch.bool, device=tokens.device)
    mask = torch.atleast_2d(torch.as_tensor(attention_mask, device=tokens.device))
    if mask.ndim != 2 or len(mask) != len(tokens) or mask.shape[1] < tokens.shape[1]:
        raise InputError(
            f"attention_mask must be [batch, tokens], to match the ids; it is {list(mask.shape)}"
        )
    return mask[:, -tokens.shape[1] :].bool()
