"""Train AnchorCoder's anchors, as a LoRA adapter."""

import argparse
from pathlib import Path
from statistics import fmean

from rehit.cli.common import print_json
from rehit.cli.kv import shared
from rehit.cli.kv.shared import PATHS, at_least, track

_TOKENS = 512


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", type=Path, required=True, metavar="FILE", help="where to save the adapter")
    add("--code", **PATHS, help="Python code to train on (Python's standard library)")
    add("--rank", type=at_least(1), default=32, metavar="N", help="LoRA's rank (32)")
    add("--window", type=at_least(0), default=64, metavar="N", help="latest tokens to keep (64)")
    add("--whole-layers", type=at_least(0), metavar="N", help="layers left uncompressed (one in seven)")
    shared.add_training_arguments(parser, steps=64, tokens=_TOKENS, rate=1e-3)


def run(args: argparse.Namespace) -> None:
    from rehit.kv.compression.saved import check_writable
    from rehit.kv.fitting import corpus, finetuning

    check_writable(args.out)
    source = corpus.read_documents(args.code, ".py") if args.code else None
    decoder = shared.open_decoder(args, is_for_fitting=True)
    length = shared.fitting_length(args.tokens, decoder.max_positions, default=_TOKENS)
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
