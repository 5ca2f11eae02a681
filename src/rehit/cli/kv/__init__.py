"""Evaluate and plan KV compression, and prepare a model for it."""

import argparse
import sys
import warnings

from rehit.cli.kv import calibrate, convert, evaluate, finetune, plan
from rehit.core.extras import needs_extra

_ACTIONS = {"eval": evaluate, "plan": plan, "calibrate": calibrate, "finetune": finetune, "convert": convert}
_DTYPES = ("auto", "float32", "bfloat16", "float16")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, metavar="ACTION")
    for name, module in _ACTIONS.items():
        action = actions.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        action.add_argument("model", metavar="MODEL", help="a Hugging Face name or a folder")
        action.set_defaults(action_to_run=module.run)
        if module is not plan:  # which reads only the model's configuration
            action.add_argument("--device", metavar="NAME", default="cpu", help="a torch device (cpu)")
            action.add_argument(
                "--dtype", choices=_DTYPES, default="auto", help="the precision (the checkpoint's)"
            )
        module.add_arguments(action)


def run(args: argparse.Namespace) -> None:
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(f"rehit: {message}", file=sys.stderr)
        if args.action_to_run is not plan.run:
            with needs_extra("torch", "KV compression"):
                import torch  # noqa: F401
                import transformers
            transformers.logging.set_verbosity_error()
            if not sys.stderr.isatty():
                transformers.logging.disable_progress_bar()
        args.action_to_run(args)
