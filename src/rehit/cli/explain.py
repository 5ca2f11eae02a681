"""`rehit explain`: ranks the causes of misses, or says why one request missed or two share no entry."""

import argparse
import os
import re

from rehit.admin.inspection import find_entry
from rehit.cli.common import add_store_arguments, opened_store, print_result, settings_from
from rehit.core.errors import InputError
from rehit.replay.causes.live import live_causes
from rehit.replay.explain.comparison import Divergence, Explanation
from rehit.replay.explain.sources import explain_miss, explain_pair, read_one, stored_request
from rehit.replay.formats import Logged
from rehit.replay.tables import cause_lines, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "a",
        metavar="A",
        nargs="?",
        help="a request's JSON file or key; without one, rank miss causes",
    )
    parser.add_argument("b", metavar="B", nargs="?", help="a second request (the nearest stored one)")
    parser.add_argument(
        "--path", metavar="PATH", default="", help="a bare body's route, such as /v1/messages (guessed)"
    )
    add_store_arguments(parser)


def run(args: argparse.Namespace) -> None:
    settings = settings_from(args)
    if args.a is None:
        with opened_store(args, must_exist=True, must_last=True) as store:
            causes = live_causes(store, settings)
        print_result(args, causes, *cause_lines(causes))
        return
    options = settings.pipeline_options()
    one = _request(args, args.a)
    if args.b:
        explanation = explain_pair(one, _request(args, args.b), options, args.path)
    else:
        with opened_store(args, must_exist=True, must_last=True) as store:
            explanation = explain_miss(one, store, options, args.path, args.a if _is_key(args.a) else "")
    print_result(args, explanation, *_lines(explanation))


def _is_key(name: str) -> bool:
    return bool(re.fullmatch("[0-9a-f]{40}", name)) and not os.path.exists(name)


def _request(args: argparse.Namespace, name: str) -> Logged:
    if not _is_key(name):
        return read_one(name)
    with opened_store(args, must_exist=True, must_last=True) as store:
        entry = find_entry(store, name)
    if entry is None:
        raise InputError(f"the store has no entry with the key {name}")
    if (logged := stored_request(entry)) is None:
        raise InputError(f"the entry {name} was stored without its request")
    return logged


def _lines(explanation: Explanation) -> list[str]:
    lines = [printable(explanation.summary)]
    if explanation.nearest_key:
        lines.append(f"B is the nearest stored request: rehit inspect {explanation.nearest_key}")
    for difference in explanation.differences:
        lines += ["", printable(difference.field) + f"  ({difference.note})" * bool(difference.note)]
        for side, text in (("A", difference.a), ("B", difference.b)):
            lines.append(f"  {side}: {'(absent)' if text is None else printable(text)}")
    if explanation.prefix and explanation.differences:
        lines += ["", _about(explanation.prefix)]
    if explanation.fixes:
        lines += ["", *map(printable, explanation.fixes)]
    if explanation.ignore_rules:
        effect = (
            "they share an entry" if explanation.rules_suffice else "that is left out, though more differs"
        )
        lines += ["", f"If the answer does not depend on it, paste this into rehit.toml, and {effect}:"]
        lines += ["", explanation.ignore_rules]
    return lines


def _about(prefix: Divergence) -> str:
    if not prefix.place and prefix.shared_tokens == prefix.prompt_tokens:
        return "The prompts are the same, so a prefix cache reuses all of it."
    amount = f"about {prefix.shared_tokens:,} of {prefix.prompt_tokens:,} tokens"
    if not prefix.place:
        return f"One prompt is the start of the other: a prefix cache reuses {amount}."
    return f"The prompts part in {prefix.place}, at character {prefix.character:,}, after {amount}."
