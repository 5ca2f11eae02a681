"""Hits against errors at each similarity threshold, on labelled pairs."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from rehit.core.errors import InputError
from rehit.core.extras import needs_extra
from rehit.semantic.calibration.training import best_threshold, held_out, train
from rehit.semantic.embedders.base import Embedder
from rehit.semantic.embedders.projection import Projection
from rehit.semantic.guards.vetoes import veto
from rehit.semantic.interval import error_interval
from rehit.semantic.pairs import Pair, embed_pairs

_THRESHOLDS = [round(step / 100, 2) for step in range(50, 101)]
_EPOCHS = 4


class Point(msgspec.Struct, frozen=True):
    similarity: float
    hits: int
    wrong: int
    hit_rate: float  # hits ÷ all pairs
    recall: float  # right hits ÷ pairs that are paraphrases
    error: float | None  # wrong hits ÷ hits
    error_interval: tuple[float, float]


class Calibration(msgspec.Struct, kw_only=True):
    pairs: int  # the number of pairs that the curves were measured on
    too_long: int
    max_error: float
    similarity: float | None  # the threshold with the most hits inside the budget
    is_certain: bool  # the threshold's whole error interval is inside the budget
    curve: list[Point]
    without_guards: list[Point]


def calibrate(
    pairs: Sequence[Pair],
    embedder: Embedder,
    max_error: float,
    *,
    fit: bool = False,
    dimensions: int | None = None,
    advance: Callable[[], None] = lambda: None,
) -> tuple[Calibration, Projection | None]:
    """Measures each threshold. With `fit`, two thirds of the pairs train a projection and are not scored."""
    readable = [pair for pair in pairs if embedder.reads_whole(pair.a) and embedder.reads_whole(pair.b)]
    if len({pair.same for pair in readable}) < 2:
        raise InputError(
            "Among the pairs that are short enough for the embedder, some must be the same and some not"
        )
    embedded, projection = embed_pairs(readable, embedder, advance), None
    rows, cosines = np.arange(len(readable)), embedded.cosines()
    if fit:
        rng = np.random.default_rng(0)
        is_held = held_out(embedded.same, rng)
        training, rows = embedded.select(~is_held), rows[is_held]
        matrix = train(np.eye(training.a.shape[1], dtype=np.float32), training, _EPOCHS, rng)
        projection = Projection(embedder.space, matrix, 0.0)
        if dimensions is not None:
            projection = projection.compressed(np.concatenate([training.a, training.b]), dimensions)
        cosines = embedded.select(rows).cosines(projection)
    same = embedded.same[rows]
    passes = np.array([veto(readable[row].b, readable[row].a) is None for row in rows])
    curve = _curve(np.where(passes, cosines, -1), same)
    certain = [point for point in curve if point.hits and point.error_interval[1] <= max_error]
    likely = [point for point in curve if point.error is not None and point.error <= max_error]
    best = max(certain or likely, key=lambda point: (point.hits, point.similarity), default=None)
    if projection is not None:
        threshold = best.similarity if best else best_threshold(cosines, same)
        projection = msgspec.structs.replace(projection, threshold=threshold)
    return Calibration(
        pairs=len(rows),
        too_long=len(pairs) - len(readable),
        max_error=max_error,
        similarity=best.similarity if best else None,
        is_certain=bool(certain),
        curve=curve,
        without_guards=_curve(cosines, same),
    ), projection


def _curve(cosines: NDArray[Any], same: NDArray[Any]) -> list[Point]:
    points = []
    for threshold in _THRESHOLDS:
        served = cosines >= threshold
        hits, wrong = int(served.sum()), int((served & ~same).sum())
        rates = hits / len(same), (hits - wrong) / max(int(same.sum()), 1), wrong / hits if hits else None
        points.append(Point(threshold, hits, wrong, *rates, error_interval(wrong, hits)))
    return points


def plot(calibration: Calibration, path: Path) -> None:
    with needs_extra("semantic", "A plot"):
        from matplotlib.figure import Figure
        from matplotlib.ticker import PercentFormatter

    figure = Figure(figsize=(6.5, 4.2), layout="constrained")
    axes = figure.subplots()
    for name, curve in (("with guards", calibration.curve), ("without", calibration.without_guards)):
        points = [point for point in curve if point.error is not None]
        axes.plot([point.error for point in points], [point.hit_rate for point in points], ".-", label=name)
    for point in calibration.curve:
        if point.similarity == calibration.similarity:
            place = (point.error or 0.0, point.hit_rate)
            axes.annotate(f"similarity {point.similarity}", place, (8, -12), textcoords="offset points")
    axes.axvline(calibration.max_error, color="grey", linestyle="--", label="budget")
    axes.set(
        xlabel="Wrong hits, of hits", ylabel="Hits, of pairs", title=f"{calibration.pairs:,} labelled pairs"
    )
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    axes.legend()
    try:
        figure.savefig(path, dpi=130)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot write the plot {path}: {error}") from error
