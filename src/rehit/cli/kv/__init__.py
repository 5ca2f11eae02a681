"""Evaluate and plan KV compression, and prepare a model for it."""

import argparse
import sys
import warnings

from rehit.cli.kv import calibrate, convert, evaluate, finetune, plan

_ACTIONS = {"eval": evaluate, "plan": plan, "calibrate": calibrate, "finetune": finetune, "convert": convert}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, metavar="ACTION")
    for name, module in _ACTIONS.items():
        action = actions.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        action.add_argument("model", metavar="MODEL", help="a Hugging Face name or a folder")
        action.set_defaults(action_to_run=module.run)
        module.add_arguments(action)


def run(args: argparse.Namespace) -> None:
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(f"rehit: {message}", file=sys.stderr)
        args.action_to_run(args)
