"""The entry point. Only the command that was asked for is imported."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from rehit import __version__
from rehit.core.errors import ConfigError, RehitError

_COMMANDS = {
    "serve": ("serve", "Run the gateway"),
    "run": ("run", "Run a program behind a private gateway"),
    "stats": ("stats", "Show hits, misses and savings"),
    "inspect": ("inspect", "Show one entry"),
    "purge": ("purge", "Erase entries from every layer"),
    "export": ("export", "Write the store to a JSON Lines file"),
    "import": ("import_", "Read an export, or pin a table of questions and answers"),
    "rekey": ("rekey", "Encrypt every entry under the first key in REHIT_ENCRYPTION_KEY"),
    "calibrate": ("calibrate", "Fit the semantic matcher to labelled pairs"),
    "replay": ("replay", "Estimate the savings on a request log"),
    "explain": ("explain", "Say why a request missed, or why two share no entry"),
    "warm": ("warm", "Fill the cache ahead of time"),
    "kv": ("kv", "Evaluate and prepare KV compression"),
    "dataset": ("dataset", "Build tokenised training data"),
}


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else list(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # stored text may not fit the terminal's encoding
    parser = argparse.ArgumentParser(prog="rehit", description="One cache for every layer of an LLM service.")
    parser.add_argument("--version", action="version", version=f"rehit {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    try:
        for name, (module, summary) in _COMMANDS.items():
            description = f"{summary}. Defaults are in parentheses."
            command = commands.add_parser(name, help=summary, description=description, allow_abbrev=False)
            if arguments[:1] == [name]:
                load_command(command, module)
        args = parser.parse_args(arguments)
        if "command_to_run" not in args:
            parser.print_help()
            sys.exit(2)
        args.command_to_run(args)
        sys.stdout.flush()
    except RehitError as error:
        print(f"rehit: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, ConfigError) else 1)
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains again at exit
        sys.exit(141)


def load_command(parser: argparse.ArgumentParser, module: str) -> None:
    loaded = import_module(f"rehit.cli.{module}")
    loaded.add_arguments(parser)
    parser.set_defaults(command_to_run=loaded.run, json=False)
    _add_json_flag(parser)


def _add_json_flag(parser: argparse.ArgumentParser) -> None:
    """Adds `--json` to the parser and its subcommands, so that the flag may appear anywhere."""
    if "--json" not in parser._option_string_actions:
        parser.add_argument("--json", action="store_true", default=argparse.SUPPRESS, help="print JSON")
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for subcommand in action.choices.values():
                _add_json_flag(subcommand)
