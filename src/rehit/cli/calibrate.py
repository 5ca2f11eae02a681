"""`rehit calibrate`: on labelled pairs, the threshold that fits a budget, or how often a judge errs."""

import argparse
import asyncio
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from rich.console import Console
from rich.table import Table

from rehit.cli.common import add_setting_arguments, print_json, progress_bar, settings_from
from rehit.cli.table_options import add_table_arguments, table_options
from rehit.core.errors import ConfigError
from rehit.core.extras import needs_extra
from rehit.semantic.judging.account import TOO_LENIENT
from rehit.semantic.options import SemanticOptions, upstream_model
from rehit.settings.gateway import Settings

if TYPE_CHECKING:
    from rehit.semantic.calibration.judge import Case, ErrorRates
    from rehit.semantic.calibration.thresholds import Calibration


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", metavar="FILE", type=Path, help="a table with the columns a, b and same")
    add_setting_arguments(
        parser, ("embedder", "max_error", "projection", "upstream", "upstream_key", "upstream_key_header")
    )
    add(
        "--plot",
        metavar="FILE",
        type=Path,
        default=Path("calibration.png"),
        help="the plot (calibration.png)",
    )
    add("--no-plot", dest="plot", action="store_const", const=None, help="draw no plot")
    add("--save", metavar="FILE", type=Path, help="train a projection, for `serve --projection`")
    add("--dimensions", metavar="N", type=int, help="with --save: compress vectors to N by PCA")
    add_table_arguments(parser)
    add("--judge", metavar="NAME", help="measure this judge instead: upstream:MODEL or module:function")
    add("--model", metavar="NAME", help="with --judge: what writes missing answers (the judge)")
    add("--path", metavar="PATH", help="with --judge: the chat API's route (OpenAI's)")


def run(args: argparse.Namespace) -> None:
    if args.judge is not None:
        _run_judge(args)
        return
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
    with table_options(args) as table:
        pairs = read_pairs(args.file, *table)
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


def _run_judge(args: argparse.Namespace) -> None:
    with needs_extra("semantic", "Calibration"):
        from rehit.semantic.calibration.judge import read_cases

    if ":" not in args.judge or not args.judge.partition(":")[2]:
        raise ConfigError(
            f"--judge must be upstream:MODEL, module:function or file.py:function, not {args.judge!r}"
        )
    if args.save or args.dimensions is not None:
        raise ConfigError("--judge measures a judge and trains nothing; run --save without it")
    settings = settings_from(args)
    with table_options(args) as table:
        cases = read_cases(args.file, table)
    rates = asyncio.run(_try_judge(args, settings, cases))
    if args.json:
        print_json(rates._asdict())
        return
    for what, errors, total, (low, high) in (
        ("Wrong answers passed", rates.passed_wrong, rates.wrong_pairs, rates.false_yes_interval),
        ("Right answers failed", rates.failed_right, rates.right_pairs, rates.false_no_interval),
    ):
        print(f"{what}: {errors:,} of {total:,}, or {errors / total:.1%} ({low:.1%} to {high:.1%})")
    if rates.unclear:
        print(f"{rates.unclear:,} replies were not a plain yes or no, and count as no.")
    if rates.false_yes >= TOO_LENIENT:
        print("This judge passes too many wrong answers to keep a budget.")
    elif upstream_model(args.judge) and rates.false_yes > settings.judge_false_yes:
        print(f"That is more than the budget assumes: serve with --judge-false-yes {rates.false_yes:.2f}")


async def _try_judge(args: argparse.Namespace, settings: Settings, cases: "list[Case]") -> "ErrorRates":
    from rehit.gateway.services import Services
    from rehit.semantic.calibration.judge import JudgeTrial, chat_call
    from rehit.stores.factory import open_store

    judge_model = upstream_model(args.judge)
    call = chat_call(args.path)
    with open_store("memory") as store, progress_bar() as progress:
        services = Services(settings, store)
        task = progress.add_task("Judging", total=len(cases))
        trial = JudgeTrial(
            args.judge,
            args.model or judge_model,
            call,
            services.locate(call.request) if settings.all_services() else None,
        )
        try:
            return await trial.run(cases, lambda: progress.advance(task))
        finally:
            await services.aclose()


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
