"""`rehit calibrate`: hits against errors on labelled pairs, and the threshold that fits a budget."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from rich.console import Console
from rich.table import Table

from rehit.cli.common import add_setting_arguments, print_json, progress_bar, settings_from
from rehit.core.errors import ConfigError
from rehit.core.extras import needs_extra
from rehit.semantic.options import SemanticOptions, upstream_model

if TYPE_CHECKING:
    from rehit.semantic.calibration.thresholds import Calibration


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", metavar="FILE", type=Path, help="a table with the columns a, b and same")
    add_setting_arguments(parser, ("embedder", "max_error", "projection"))
    add("--plot", metavar="FILE", type=Path, default=Path("calibration.png"), help="(calibration.png)")
    add("--no-plot", dest="plot", action="store_const", const=None, help="print only")
    add("--save", metavar="FILE", type=Path, help="train a projection, for `serve --projection`")
    add("--dimensions", metavar="N", type=int, help="with --save: compress vectors to N by PCA")
    add("--encoding", metavar="NAME", help="for a file that is not Unicode, such as cp1252")


def run(args: argparse.Namespace) -> None:
    with needs_extra("semantic", "Calibration"):
        from rehit.semantic.calibration.thresholds import calibrate, plot
        from rehit.semantic.embedders.factory import open_models
        from rehit.semantic.pairs import read_pairs

    settings = settings_from(args)
    projection = "" if args.save else settings.projection
    options = SemanticOptions(embedder=settings.embedder, max_error=settings.max_error, projection=projection)
    if upstream_model(options.embedder):
        raise ConfigError(
            "calibrate has no credentials for an embedder behind the upstream; name a local one"
        )
    if args.dimensions is not None and not args.save:
        raise ConfigError("--dimensions goes with --save")
    pairs = read_pairs(args.file, args.encoding)
    embedder = open_models(options).embedder
    with progress_bar() as progress:
        task = progress.add_task("Embedding", total=len(pairs))
        calibration, fitted = calibrate(
            pairs,
            embedder,
            options.max_error,
            fit=bool(args.save),
            dimensions=args.dimensions,
            advance=lambda: progress.advance(task),
        )
    if fitted is not None:
        fitted.save(args.save)
    if not args.json:
        _print(calibration, args.save or projection)
    if args.plot:
        plot(calibration, args.plot)
    if args.json:
        print_json(msgspec.to_builtins(calibration) | {"plot": args.plot and str(args.plot)})
    elif args.plot:
        print(f"The plot is in {args.plot}.")


def _print(calibration: "Calibration", projection: Path | str) -> None:
    table = Table(title=f"{calibration.pairs:,} pairs, guards on", box=None)
    for heading in ("Similarity", "Hit rate", "Paraphrases hit", "Wrong", "Error", "95% interval"):
        table.add_column(heading, justify="right")
    for step, point in enumerate(calibration.curve):
        is_chosen = point.similarity == calibration.similarity
        if point.error is not None and (step % 5 == 0 or is_chosen):
            low, high = point.error_interval
            rates = f"{point.similarity:.2f}", f"{point.hit_rate:.1%}", f"{point.recall:.1%}"
            errors = f"{point.wrong} of {point.hits}", f"{point.error:.1%}", f"{low:.1%} to {high:.1%}"
            table.add_row(*rates, *errors, style="bold" if is_chosen else None)
    Console().print(table)
    if calibration.too_long:
        print(f"Left out {calibration.too_long:,} pairs that are too long for the embedder.")
    budget = f"{calibration.max_error * 100:g}%"
    if calibration.similarity is None:
        print(f"No threshold keeps the error within {budget} on these pairs.")
        return
    projected = f" --projection {projection}" if projection else ""
    flags = f"--semantic --similarity {calibration.similarity}{projected}"
    print(f"The most hits within {budget}: rehit serve {flags}")
    if not calibration.is_certain:
        print("These pairs are too few to be sure of that: the interval reaches past the budget.")
