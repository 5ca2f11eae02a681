"""Train AnchorCoder's anchors, as a LoRA adapter."""

import argparse
from pathlib import Path
from statistics import fmean

from rehit.cli.common import print_json
from rehit.cli.kv.shared import (
    PATHS,
    add_model_arguments,
    at_least,
    fitting_length,
    open_decoder,
    rate,
    require_torch,
    track,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument
    add("--out", type=Path, required=True, metavar="FILE", help="where to save the adapter")
    add("--code", **PATHS, help="files, or folders of *.py (Python's standard library)")
    add("--steps", type=at_least(1), default=64, metavar="N", help="each on one sample (64)")
    add("--tokens", type=at_least(32), metavar="N", help="the length of a sample (512)")
    add("--rank", type=at_least(1), default=32, metavar="N", help="of LoRA (32)")
    add("--window", type=at_least(0), default=64, metavar="N", help="latest tokens that stay (64)")
    add("--whole-layers", type=at_least(0), metavar="N", help="layers left uncompressed (one in seven)")
    add("--learning-rate", type=rate, default=1e-3, metavar="RATE", help="the peak (0.001)")


def run(args: argparse.Namespace) -> None:
    require_torch()
    from rehit.kv.compression import corpus, finetuning
    from rehit.kv.compression.saved import check_writable

    check_writable(args.out)
    decoder = open_decoder(args)
    length = fitting_length(args.tokens, decoder.max_positions, default=512)
    source = corpus.read_documents(args.code, "*.py") if args.code else None
    samples = finetuning.training_samples(decoder, length, args.steps, source)
    adapter = finetuning.new_adapter(decoder, samples, args.rank, args.window, args.whole_layers)
    steps = finetuning.train(decoder, adapter, samples, args.steps, args.learning_rate)
    losses = list(track(steps, "Training", args.steps))
    finetuning.save_adapter(args.out, decoder, adapter)
    if args.json:
        print_json({"path": str(args.out), "whole_layers": adapter.whole_layers, "losses": losses})
        return
    tenth = max(len(losses) // 10, 1)
    print(f"The KL from the full cache went from {fmean(losses[:tenth]):.3f} to {fmean(losses[-tenth:]):.3f}")
    print(f'Use it with: rehit.kv.compress(model, "anchor", adapter={str(args.out)!r})')
