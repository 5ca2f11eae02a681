"""Sampling parameters, and the sampler that chooses each next token."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec
import numpy as np

from rehit.core.errors import ConfigError, InputError
from rehit.engine.pages.layout import Array

MAX_CHOICES = 128
MAX_STOPS = 64
MAX_STOP_LENGTH = 1000

_MIN_TEMPERATURE = 1e-5  # a temperature below this is greedy
_RANGES = {  # field: whole numbers only, least, most
    "max_tokens": (True, 0, math.inf),
    "n": (True, 1, MAX_CHOICES),
    "temperature": (False, 0, 2),
    "top_p": (False, 0, 1),
    "top_k": (True, -1, math.inf),
    "min_p": (False, 0, 1),
    "presence_penalty": (False, -2, 2),
    "frequency_penalty": (False, -2, 2),
    "repetition_penalty": (False, 0.01, 10),
    "seed": (True, -math.inf, math.inf),
    "logprobs": (True, 0, 20),
}


class Sampling(msgspec.Struct, frozen=True, kw_only=True):
    max_tokens: int | None = None  # None is as many as fit
    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0  # 0 and -1 are no limit
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0  # divides the logits of tokens in the prompt and the answer
    logit_bias: dict[int, float] = {}
    seed: int | None = None
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    logprobs: int | None = None  # how many alternatives to report beside each token's own

    def __post_init__(self) -> None:
        for name, (is_whole, least, most) in _RANGES.items():
            if (value := getattr(self, name)) is not None or name not in ("max_tokens", "seed", "logprobs"):
                check_number(name, value, is_whole, least, most)
        for bias in self.logit_bias.values():
            check_number("each logit_bias", bias, False, -100, 100)
        if type(self.ignore_eos) is not bool:
            raise InputError("ignore_eos must be true or false")
        are_texts = all(isinstance(text, str) and len(text) <= MAX_STOP_LENGTH for text in self.stop)
        if len(self.stop) > MAX_STOPS or not are_texts:
            raise InputError(
                f"stop must be at most {MAX_STOPS} strings of at most {MAX_STOP_LENGTH} characters"
            )


def model_defaults(generation_config: dict[str, Any]) -> dict[str, Any]:
    """The sampling parameters that a model's `generation_config.json` recommends."""
    names = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
    defaults = {name: generation_config[name] for name in names if generation_config.get(name) is not None}
    try:
        Sampling(**defaults)
    except InputError as error:
        raise ConfigError(f"in the model's generation_config.json, {error}") from error
    return defaults


def check_number(name: str, value: Any, is_whole: bool, least: float, most: float) -> None:
    kinds = (int, np.integer) if is_whole else (int, float, np.number)
    if isinstance(value, bool) or not isinstance(value, kinds) or not least <= value <= most:
        bounds = (
            f" from {least} to {most}" if most < math.inf else f" of at least {least}" * (least > -math.inf)
        )
        raise InputError(f"{name} must be a {'whole ' * is_whole}number{bounds}, not {value!r:.50}")


class Logprobs(NamedTuple):
    """Log probabilities under the model itself, before any temperature or penalty."""

    chosen: float
    top: list[tuple[int, float]]


class Sampler:
    """Samples the tokens of one choice, with its own random state and token counts."""

    def __init__(self, sampling: Sampling, choice: int, prompt: Iterable[int] = ()) -> None:
        self._seen = set(prompt) if sampling.repetition_penalty != 1 else None
        self._sampling = sampling
        self._counts: Counter[int] = Counter()
        seed = None if sampling.seed is None else (int(sampling.seed) % 2**64, choice)
        self._random = np.random.default_rng(seed)

    def pick(self, logits: Array, is_allowed: Array | None = None) -> int:
        scores = self._adjusted(logits)
        if is_allowed is not None:
            scores = np.where(is_allowed, scores, -np.inf)
        token = int(scores.argmax()) if self._sampling.temperature < _MIN_TEMPERATURE else self._draw(scores)
        self._counts[token] += 1
        return token

    def _adjusted(self, logits: Array) -> Array:
        sampling = self._sampling
        if self._seen is not None:
            logits, seen = logits.copy(), np.fromiter(self._seen.union(self._counts), np.int64)
            logits[seen] *= float(sampling.repetition_penalty) ** -np.sign(logits[seen])
        changes = dict(sampling.logit_bias)
        if sampling.presence_penalty or sampling.frequency_penalty:
            for token, count in self._counts.items():
                penalty = sampling.presence_penalty + sampling.frequency_penalty * count
                changes[token] = changes.get(token, 0) - penalty
        if changes:
            logits = logits.copy()
            logits[list(changes)] += list(changes.values())
        return logits

    def _draw(self, scores: Array) -> int:
        sampling = self._sampling
        weights = np.exp((scores - scores.max()) / np.float32(sampling.temperature))
        floor = sampling.min_p
        if sampling.top_k > 0 or sampling.top_p < 1:
            ranked = np.sort(weights)[::-1][: sampling.top_k if sampling.top_k > 0 else None]
            mass = ranked.cumsum(dtype=np.float64)
            floor = max(floor, ranked[np.searchsorted(mass, sampling.top_p * mass[-1])])
        if floor:
            weights *= weights >= floor
        # Gumbel-max sampling, in its exponential form. Unlike inverse CDF sampling, it seldom depends on the
        # last bits of the logits, so a seed gives the same text with or without caching and batching.
        clocks = self._random.standard_exponential(len(weights), np.float32) + np.float32(1e-30)
        return int((weights / clocks).argmax())


def logprobs_of(logits: Array, token: int, count: int) -> Logprobs:
    shifted = logits - logits.max()
    logprobs = shifted - np.log(np.exp(shifted).sum())
    count = min(count, len(logits))
    top = np.argpartition(-logprobs, count - 1)[:count].tolist() if count else []
    ranked = sorted(((other, float(logprobs[other])) for other in top), key=lambda pair: -pair[1])
    return Logprobs(float(logprobs[token]), ranked)
