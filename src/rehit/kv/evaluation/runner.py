"""Runs every task for every method and budget."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple, cast

from rehit.core.errors import ConfigError
from rehit.kv.block import Compression
from rehit.kv.compression.compressor import Compressor
from rehit.kv.compression.decoder import Decoder
from rehit.kv.compression.names import FULL, parse_keep, parse_names
from rehit.kv.evaluation.quality import evaluate_passage
from rehit.kv.evaluation.speed import Speed, time_generation
from rehit.kv.evaluation.summary import Row, summarise
from rehit.kv.evaluation.tasks import Passage
from rehit.kv.factory import assemble

TRAINED_ANCHORS = "anchor, fine-tuned"


class Trial(NamedTuple):
    method: str
    keep: float | None
    compressor: Compressor


def budgets_to_try(methods: Sequence[str], keeps: Sequence[float]) -> list[tuple[str, float | None]]:
    """Each method at each budget, or once if it takes none. Bad names and budgets are refused."""
    budgets = [parse_keep(keep) for keep in keeps]
    tried = ((name, keep) for name in methods for keep in (budgets if parse_names(name).scorer else [None]))
    return list(dict.fromkeys(tried))


def make_trials(
    decoder: Decoder,
    budgets: Sequence[tuple[str, float | None]],
    predictors: Path | None = None,
    adapter: Path | None = None,
) -> list[Trial]:
    if predictors is not None and not any("aqua" in method for method, _ in budgets):
        raise ConfigError("--predictors is for the method aqua")
    trials = [Trial(FULL, None, Compressor(decoder))]
    for method, keep in budgets:
        trials.append(
            Trial(method, keep, assemble(decoder, method, keep, predictors if "aqua" in method else None))
        )
    if adapter is not None:
        trials.append(Trial(TRAINED_ANCHORS, None, assemble(decoder, "anchor", adapter=adapter)))
    return trials


def time_trial(trial: Trial, token_ids: list[int]) -> Speed:
    """The full cache is timed as transformers runs it, outside any block."""
    with nullcontext() if trial.method == FULL else Compression(trial.compressor, trial.method):
        return cast(Speed, time_generation(trial.compressor.decoder.model, token_ids))


def evaluate(
    trials: Sequence[Trial],
    prose: Sequence[Passage],
    code: Sequence[Passage],
    track: Callable[[Sequence[Any], str], Iterable[Any]],
) -> list[Row]:
    """`track` wraps each long loop, to show progress."""
    compressors = {str(number): trial.compressor for number, trial in enumerate(trials)}
    on_prose = [evaluate_passage(passage, compressors) for passage in track(prose, "Prose and facts")]
    on_code = [evaluate_passage(passage, compressors) for passage in track(code, "Code")]
    return [
        summarise(
            trial.method,
            trial.keep,
            trial.compressor.nbytes,
            [outcomes[name] for outcomes in on_prose],
            [outcomes[name] for outcomes in on_code],
            time_trial(trial, prose[0].context),
        )
        for name, trial in zip(compressors, track(trials, "Speed"), strict=True)
    ]
