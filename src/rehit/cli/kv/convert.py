"""Make a model with fewer KV heads (GQA or MQA), and train it briefly."""

import argparse
import warnings
from pathlib import Path

from rehit.cli.common import print_json
from rehit.cli.kv import shared
from rehit.cli.kv.shared import PATHS, at_least, track
from rehit.kv.compression.names import MODEL_TYPES

_TOKENS = 256


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--kv-heads", type=at_least(1), required=True, metavar="N", help="KV heads to keep; 1 is MQA")
    add("--out", type=Path, required=True, metavar="DIR", help="a new folder for the model")
    add("--text", **PATHS, help="text to train on (Python's reference and library)")
    shared.add_training_arguments(parser, steps=100, tokens=_TOKENS, rate=5e-4)


def run(args: argparse.Namespace) -> None:
    from rehit.kv.compression.saved import check_new_folder
    from rehit.kv.fitting import conversion, corpus

    check_new_folder(args.out)
    documents = corpus.read_documents(args.text, ".txt") if args.text else None
    decoder = shared.open_decoder(args)
    model = conversion.pool_heads(decoder, args.kv_heads)
    if model.config.model_type not in MODEL_TYPES:
        warnings.warn(
            f"The new model is a {model.config.model_type}: transformers runs it, "
            "but rehit's engine and rehit.kv.compress do not.",
            stacklevel=1,
        )
    length = shared.fitting_length(args.tokens, decoder.max_positions, default=_TOKENS)
    training, held_out = conversion.split_samples(decoder, length, args.steps, documents)
    perplexity = {"before": conversion.perplexity(decoder.model, held_out)}
    perplexity["pooled"] = conversion.perplexity(model, held_out)
    steps = conversion.uptrain(model, training, args.steps, args.learning_rate)
    list(track(steps, "Training", args.steps))
    perplexity["after"] = conversion.perplexity(model, held_out)
    conversion.save_model(args.out, model, decoder.tokenizer)

    head_bytes = decoder.num_layers * decoder.entry_bytes
    sizes = {"before": head_bytes * decoder.num_kv_heads, "after": head_bytes * args.kv_heads}
    if args.json:
        print_json({"path": str(args.out), "bytes_per_token": sizes, "perplexity": perplexity})
        return
    stages = {"before": "Original", "pooled": "Heads averaged", "after": f"Trained for {args.steps} steps"}
    rows = [
        (name, f"{sizes.get(key, sizes['after']):,}", f"{perplexity[key]:,.2f}")
        for key, name in stages.items()
    ]
    shared.print_table(("Model", "KV bytes a token", "Perplexity"), rows)
    print(f"Perplexity is on {len(held_out) * length:,} held-out tokens. The model is in {args.out}")
