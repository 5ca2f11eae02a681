"""Fit and save the predictors of aqua."""

import argparse
from pathlib import Path

from rehit.cli.common import print_json
from rehit.cli.kv import shared
from rehit.cli.kv.shared import PATHS, at_least, track
from rehit.core.units import format_size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--text", **PATHS, help="text like your prompts: files or folders")
    add("--tokens", type=at_least(1024), default=16384, metavar="N", help="tokens to fit on (16384)")
    add("--out", type=Path, metavar="FILE", help="the predictors' file (the user's cache folder)")


def run(args: argparse.Namespace) -> None:
    from rehit.kv.compression.saved import check_writable
    from rehit.kv.fitting import calibration, corpus

    documents = corpus.read_documents(args.text, ".txt") if args.text else None
    decoder = shared.open_decoder(args, is_for_fitting=True)
    path = args.out or calibration.default_path(decoder)
    check_writable(path)
    samples = calibration.calibration_samples(decoder, args.tokens, documents)
    calibration.save_predictors(path, decoder, calibration.calibrate(decoder, track(samples, "Reading")))
    num_tokens, size = sum(map(len, samples)), path.stat().st_size
    if args.json:
        print_json({"path": str(path), "tokens": num_tokens, "bytes": size})
        return
    print(f"Fitted on {num_tokens:,} tokens and saved {format_size(size)} in {path}")
    print(f'Use it with: rehit.kv.compress(model, "aqua"{f", predictors={str(path)!r}" if args.out else ""})')
