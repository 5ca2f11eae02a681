"""Measure the memory, quality and speed of each method and budget."""

import argparse
import sys
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rehit.cli.common import print_json
from rehit.cli.kv import shared
from rehit.cli.kv.shared import PATHS, at_least, track
from rehit.core.errors import ConfigError
from rehit.core.units import format_size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--methods", nargs="+", metavar="NAME", help="methods such as snapkv or kvzip+int4 (all)")
    add(
        "--keep",
        nargs="+",
        type=float,
        default=[0.1, 0.3],
        metavar="SHARE",
        help="shares to keep (0.1 0.3)",
    )
    add("--tokens", type=at_least(256), metavar="N", help="context length (up to 1000)")
    add("--samples", type=at_least(1), default=3, metavar="N", help="contexts of each kind (3)")
    add("--text", **PATHS, help="files or folders of prose")
    add("--code", **PATHS, help="files or folders of Python")
    add("--predictors", type=Path, metavar="FILE", help="aqua's predictors, from `rehit kv calibrate`")
    add("--adapter", type=Path, metavar="FILE", help="also try the anchors of `rehit kv finetune`")
    add(
        "--plot",
        type=Path,
        default="kv-eval.png",
        metavar="FILE",
        help="the plot: .png, .svg or .pdf (kv-eval.png)",
    )


def run(args: argparse.Namespace) -> None:
    from rehit.kv.compression.names import METHODS
    from rehit.kv.compression.saved import check_writable
    from rehit.kv.evaluation import plot, runner, summary, tasks
    from rehit.kv.fitting import corpus

    names = [name for each in args.methods or (*METHODS, "kvzip+int4") for name in each.split(",")]
    budgets = runner.budgets_to_try(names, args.keep)
    if args.plot.suffix.lower() not in plot.FORMATS:
        raise ConfigError(f"--plot must end in one of {', '.join(plot.FORMATS)}, not {args.plot.name!r}")
    check_writable(args.plot)
    text = corpus.read_documents(args.text, ".txt") if args.text else corpus.python_prose(held_out=True)
    source = corpus.read_documents(args.code, ".py") if args.code else corpus.python_code(held_out=True)
    decoder = shared.open_decoder(args)
    if decoder.is_emulated:
        warnings.warn(
            "This processor is slow in 16 bits. --dtype float32 is several times faster, "
            "with a cache twice as large.",
            stacklevel=1,
        )
    room = decoder.max_positions - tasks.ROOM_AFTER_CONTEXT
    length = shared.fitting_length(args.tokens, room, default=1000)
    prose = tasks.prose_passages(decoder, text, length, args.samples)
    code = tasks.code_passages(decoder, source, length, args.samples)

    trials = runner.make_trials(decoder, budgets, args.predictors, args.adapter)
    rows = runner.evaluate(trials, prose, code, track)
    title = f"{args.model}: {len(prose)} prose and {len(code)} code contexts of {length:,} tokens"
    if args.json:
        results = [{name: _plain(value) for name, value in asdict(row).items()} for row in rows]
        sizes = {"tokens": length, "prose_samples": len(prose), "code_samples": len(code)}
        print_json({"model": args.model, **sizes, "plot": str(args.plot), "results": results})
    else:
        print(title)
        shared.print_table(summary.HEADER, (row.cells() for row in rows))
        for method, size in {row.method: row.shared_bytes for row in rows if row.shared_bytes}.items():
            print(f"{method} also holds {format_size(size)} of predictors, once for all sequences.")
    plot.save_plot(rows, title, args.plot)
    print(f"The plot is in {args.plot}", file=sys.stderr)


def _plain(value: Any) -> Any:
    return value._asdict() if isinstance(value, tuple) else value  # type: ignore[attr-defined]
