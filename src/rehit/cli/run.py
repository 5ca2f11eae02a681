"""`rehit run`: runs a command behind a private gateway."""

import argparse
import logging
import os
import sys
from pathlib import Path

from rehit.cli.common import add_setting_arguments, settings_from
from rehit.core.errors import ConfigError
from rehit.run.cassettes.cassette import Cassette
from rehit.run.cassettes.player import CassettePlayer
from rehit.run.child import exit_like, run_child
from rehit.run.gateway import PrivateGateway
from rehit.run.left_alone import left_alone
from rehit.run.settings import for_a_run
from rehit.run.variables import placeholder_keys

EXIT_UNRECORDED = 3

_SETTINGS = (
    "store cassette offline samples share_users ttl max_size semantic max_body upstream_timeout".split()
)
_MAX_LISTED = 20
_NO_CALLS = (
    "no call reached the cache. The program may have made none, or it sets its own base URL in code or in a "
    "file, or its client reads none of the variables that rehit sets, such as OPENAI_BASE_URL."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "rehit run [flags] -- COMMAND [ARGUMENT ...]"
    add_setting_arguments(parser, _SETTINGS)
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="the program to run")


def run(args: argparse.Namespace) -> None:
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command:
        raise ConfigError("give a command to run, as in: rehit run -- python script.py")
    logging.basicConfig(format="rehit: %(message)s")
    settings, player, cassette = for_a_run(settings_from(args)), None, None
    if settings.cassette:
        if Path(settings.cassette).is_file():
            raise ConfigError(f"--cassette takes a folder, and {settings.cassette} is a file")
        player = CassettePlayer(settings.pipeline_options())
        cassette = player.cassette = Cassette(Path(settings.cassette), settings.offline)
    with PrivateGateway(settings, player) as gateway:
        try:
            status = run_child(command, _environment(gateway, command, settings.offline))
        except OSError as error:
            _say(f"cannot run {command[0]}: {error.strerror}")
            sys.exit(127 if isinstance(error, FileNotFoundError) else 126)
    tally = gateway.tally
    for message in [*(cassette.problems if cassette else ()), *list(dict.fromkeys(tally.refusals))[:3]]:
        _say(message)
    # After a failure, files are unused only because the run did not get to them.
    if cassette and status == 0 and not tally.refusals and (unused := cassette.folder.unused()):
        listed = "".join(f"\n  {file}" for file in unused[:_MAX_LISTED]) + "\n  …" * (
            len(unused) > _MAX_LISTED
        )
        _say(f"this run left {len(unused)} of the cassette's files unused:{listed}")
    summary = tally.summary(settings.prices) + f", {len(tally.refusals)} not recorded" * bool(tally.refusals)
    _say(summary if tally.num_calls else _NO_CALLS)
    exit_like(EXIT_UNRECORDED if tally.refusals and status >= 0 else status)


def _environment(gateway: PrivateGateway, command: list[str], is_offline: bool) -> dict[str, str]:
    variables = gateway.point(os.environ, takes_all=is_offline)
    for name, reason in left_alone(os.environ, command, is_offline).items():
        if variables.pop(name, None) and reason:
            _say(reason)
    keys = placeholder_keys(os.environ) if is_offline else {}
    if "OPENAI_BASE_URL" not in variables:
        keys.pop("OPENAI_API_KEY", None)  # with it, a client could call OpenAI past the gateway
    return {**os.environ, **variables, **keys}


def _say(message: str) -> None:
    print(f"rehit: {message}", file=sys.stderr, flush=True)
