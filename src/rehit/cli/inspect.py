"""`rehit inspect`: shows one entry."""

import argparse
import json
import re
from urllib.parse import quote

from rehit.admin.inspection import inspect
from rehit.cli.common import print_json
from rehit.cli.remote import add_target_arguments, ask
from rehit.core.errors import InputError

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("key", metavar="KEY", help="from a reply's Cache-Status header")
    add_target_arguments(parser)


def run(args: argparse.Namespace) -> None:
    key = args.key.strip().strip('"')
    route = f"inspect?key={quote(key, errors='replace')}"
    entry = ask(args, route, "key", lambda store: inspect(store, key))
    if entry is None:
        raise InputError(f"there is no entry with the key {key!a}; it may have expired or been purged")
    if args.json:
        print_json(entry)
        return
    for name, value in entry.items():
        if value not in (None, "", []):
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            # Stored text must not be able to steer the terminal.
            print(f"{name:<12} {_CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)}")
