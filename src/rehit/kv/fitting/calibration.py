"""Fits, saves and finds AQUA-KV's predictors."""

import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from weakref import WeakKeyDictionary

import platformdirs
import torch
from torch import Tensor

from rehit.core.errors import InputError
from rehit.kv.compression.decoder import Decoder
from rehit.kv.compression.names import NUM_SINKS
from rehit.kv.compression.recording import Recording
from rehit.kv.compression.saved import load_tensors, save_tensors
from rehit.kv.fitting.corpus import mixed_samples, take_samples
from rehit.kv.methods.aqua import Predictor, fit_predictors

BRIEF_TOKENS = 4096
_SAMPLE_TOKENS = 512

# So that a model is calibrated once, not for every block.
_brief_fits: WeakKeyDictionary[torch.nn.Module, tuple[str, list[Predictor]]] = WeakKeyDictionary()


def default_path(decoder: Decoder) -> Path:
    return platformdirs.user_cache_path("rehit") / "aqua" / f"{decoder.fingerprint()}.safetensors"


def calibration_samples(
    decoder: Decoder, num_tokens: int, documents: Iterable[str] | None = None
) -> list[list[int]]:
    """By default prose and code; random tokens for a model with no tokenizer."""
    length = min(_SAMPLE_TOKENS, decoder.max_positions)
    count = -(-num_tokens // length)
    if documents is not None:
        return take_samples(decoder, documents, length, count)
    if not decoder.has_tokenizer:
        random = torch.Generator().manual_seed(0)
        return torch.randint(decoder.config.vocab_size, (count, length), generator=random).tolist()  # type: ignore[no-any-return]
    return mixed_samples(decoder, length, count, held_out=False)


def calibrate(
    decoder: Decoder, samples: Iterable[list[int]], *, across_layers: bool = True
) -> list[Predictor]:
    collected: list[list[Tensor]] = [[] for _ in range(decoder.num_layers)]
    for sample in samples:
        for layer in Recording.of(decoder, sample).layers:
            keys = decoder.rotate(layer.keys, -torch.arange(len(sample), device=layer.keys.device))
            collected[layer.index].append(torch.stack([keys, layer.values])[:, :, NUM_SINKS:].cpu())

    def layers() -> Iterator[tuple[Tensor, Tensor]]:
        while collected:
            keys, values = torch.cat(collected.pop(0), dim=2).to(decoder.device).float().transpose(1, 2)
            yield keys, values

    return fit_predictors(layers(), across_layers=across_layers)


def save_predictors(path: Path, decoder: Decoder, predictors: list[Predictor]) -> None:
    tensors = {
        f"{i}.{name}": value for i, each in enumerate(predictors) for name, value in each._asdict().items()
    }
    save_tensors(path, "predictors", decoder, tensors)


def find_predictors(decoder: Decoder, path: Path | None) -> list[Predictor]:
    """Load the predictors from `path` or from the default file, or else calibrate briefly."""
    if path is not None:
        return _load(path, decoder)
    path, reason = default_path(decoder), "No predictors are saved for this model"
    if path.exists():
        try:
            return _load(path, decoder)
        except InputError as error:
            reason = str(error)
    fitted_for, predictors = _brief_fits.get(decoder.model, ("", []))
    if fitted_for != path.name:
        warnings.warn(
            f"{reason}. aqua is calibrating briefly, on {BRIEF_TOKENS:,} tokens; "
            "`rehit kv calibrate MODEL` saves better predictors, once.",
            stacklevel=4,
        )
        predictors = calibrate(decoder, calibration_samples(decoder, BRIEF_TOKENS))
        _brief_fits[decoder.model] = path.name, predictors
    return [Predictor(*(tensor.to(decoder.device) for tensor in predictor)) for predictor in predictors]


def _load(path: Path, decoder: Decoder) -> list[Predictor]:
    tensors, _ = load_tensors(path, "predictors", decoder)
    try:
        return [
            Predictor(*(tensors[f"{index}.{name}"] for name in Predictor._fields))
            for index in range(2 * decoder.num_layers)
        ]
    except KeyError as error:
        raise InputError(f"{path} is damaged: it lacks {error}. Make it again") from error
