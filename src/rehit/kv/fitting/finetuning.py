"""Trains, saves and loads AnchorCoder adapters."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from rehit.core.errors import ConfigError, InputError, first_line
from rehit.kv.compression.compressor import Compressor, mean_kl
from rehit.kv.compression.decoder import Decoder
from rehit.kv.compression.history import History, SequenceState
from rehit.kv.compression.names import NUM_SINKS
from rehit.kv.compression.recording import Recording
from rehit.kv.compression.saved import load_tensors, save_tensors
from rehit.kv.fitting.corpus import python_code, take_samples
from rehit.kv.fitting.descent import descend
from rehit.kv.methods.anchorcoder import AnchorAdapter, AnchoredCompressor

_PROBE_TOKENS = 96


def training_samples(
    decoder: Decoder, length: int, steps: int, documents: Iterable[str] | None = None
) -> list[list[int]]:
    """By default from the standard library, spread over as many modules as there are steps."""
    if documents is not None:
        return take_samples(decoder, documents, length, steps)
    return take_samples(decoder, python_code(held_out=False), length, steps, per_document=1 + steps // 300)


def new_adapter(
    decoder: Decoder, samples: list[list[int]], rank: int, window: int, num_whole: int | None = None
) -> AnchorAdapter:
    num_whole = decoder.num_layers // 7 if num_whole is None else num_whole
    return AnchorAdapter(decoder, rank, window, _choose_whole_layers(decoder, samples[:3], num_whole, window))


def _choose_whole_layers(decoder: Decoder, samples: list[list[int]], count: int, window: int) -> list[int]:
    """The layers that change the predictions most when they alone are cut down to line ends and a window."""
    if not 0 <= count < decoder.num_layers:
        raise ConfigError(
            f"The number of whole layers must be from 0 to {decoder.num_layers - 1}, not {count}"
        )
    harm, full = torch.zeros(decoder.num_layers), Compressor(decoder)
    for sample in samples:
        split = max(len(sample) - _PROBE_TOKENS, len(sample) // 2)
        context, probe = sample[:split], sample[split:]
        history = Recording.of(decoder, context).compressed(full)
        truth = full.predict(history, probe)
        kept = torch.tensor(["\n" in text for text in decoder.spell(context)], device=decoder.device)
        kept[:NUM_SINKS] = kept[max(split - window, 0) :] = True
        for index in range(decoder.num_layers):
            cut = history.fork()
            cut.layers[index].evict(kept)
            harm[index] += mean_kl(truth, full.predict(cut, probe))
    return sorted(harm.topk(count).indices.tolist())


def train(
    decoder: Decoder, adapter: AnchorAdapter, samples: list[list[int]], steps: int, learning_rate: float
) -> Iterator[float]:
    """Train on one sample a step, and yield each step's loss: the KL from the uncompressed model."""

    def predicted(by: Compressor, sample: list[int]) -> Tensor:
        return decoder.logits(by.feed(History("", [SequenceState()]), sample)).log_softmax(-1)

    def loss(sample: list[int]) -> Tensor:
        with torch.no_grad():
            truth = predicted(Compressor(decoder), sample)
        ours = predicted(AnchoredCompressor(decoder, adapter), sample)
        return torch.nn.functional.kl_div(ours, truth, reduction="batchmean", log_target=True)

    return descend(decoder.model, list(adapter.parameters()), loss, samples, steps, learning_rate)


def save_adapter(path: Path, decoder: Decoder, adapter: AnchorAdapter) -> None:
    settings = {"rank": adapter.rank, "window": adapter.window, "whole_layers": adapter.whole_layers}
    save_tensors(path, "adapter", decoder, adapter.state_dict(), **settings)


def load_adapter(path: Path, decoder: Decoder) -> AnchorAdapter:
    tensors, settings = load_tensors(path, "adapter", decoder)
    try:
        adapter = AnchorAdapter(decoder, **settings)
        adapter.load_state_dict(tensors)
    except (TypeError, RuntimeError) as error:
        raise InputError(f"{path} is damaged: {first_line(error)} Make it again") from error
    return adapter.requires_grad_(False).to(decoder.model.dtype)  # type: ignore[no-any-return]
