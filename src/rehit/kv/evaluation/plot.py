"""Quality against memory, with one line for each method."""

from collections.abc import Callable, Sequence
from pathlib import Path

from rehit.core.extras import needs_extra
from rehit.kv.compression.names import FULL
from rehit.kv.evaluation.summary import Row

with needs_extra("torch", "The plot"):
    from matplotlib import colormaps
    from matplotlib.figure import Figure

_PANELS: dict[str, Callable[[Row], float]] = {
    "Facts found, question seen (%)": lambda row: 100 * row.facts_seen.share,
    "Facts found, question asked later (%)": lambda row: 100 * row.facts_later.share,
    "KL on prose (nats; lower is better)": lambda row: row.kl,
    "Loss on code (nats; lower is better)": lambda row: row.code_loss,
}
FORMATS = (".png", ".svg", ".pdf")


def save_plot(rows: Sequence[Row], title: str, path: Path) -> None:
    figure = Figure(figsize=(11, 7.5), layout="constrained")
    figure.suptitle(title)
    full = next(row for row in rows if row.method == FULL)
    methods = list(dict.fromkeys(row.method for row in rows if row is not full))
    for axes, (label, read) in zip(figure.subplots(2, 2, sharex=True).flat, _PANELS.items(), strict=True):
        axes.axhline(read(full), color="black", linestyle=":", label="full cache")
        for number, method in enumerate(methods):
            points = sorted(
                (100 * r.bytes_per_token / full.bytes_per_token, read(r)) for r in rows if r.method == method
            )
            colour = colormaps["tab20"]((2 * number + number // 10) % 20)
            axes.plot(
                *zip(*points, strict=True), marker="os^Dv"[number % 5], color=colour, label=method, alpha=0.85
            )
        axes.set(title=label, xscale="log")
        axes.set_xticks([5, 10, 20, 50, 100], labels=["5", "10", "20", "50", "100"])
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    figure.supxlabel("Memory (% of the full cache)")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center")
    figure.savefig(path, dpi=90)
