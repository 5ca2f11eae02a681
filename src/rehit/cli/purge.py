"""`rehit purge`: erases entries from every layer."""

import argparse
import sys
from typing import Any

from rehit.admin.purging import FILTERS, purge_and_report
from rehit.cli.common import print_result, settings_from, store_name
from rehit.cli.remote import add_target_arguments, ask, target_url
from rehit.core.entry import Layer

_HELP = {
    "key": "one entry, by the key in Cache-Status",
    "tag": "entries with this tag",
    "namespace": "entries in this namespace",
    "model": "entries of this model, except pinned ones",
    "tenant": "entries of this tenant, as `rehit inspect` names it",
    "credential": "entries of this API key; `-` reads standard input",
    "user": "entries of this end user",
}


class _Once(argparse.Action):
    """Refuses a repeated filter, which would replace the first value and leave that value's entries."""

    def __call__(self, parser: argparse.ArgumentParser, args: Any, value: Any, option: Any = None) -> None:
        if getattr(args, self.dest) is not None:
            parser.error(f"{option} can be given once; run a purge for each value")
        setattr(args, self.dest, value)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    filters = parser.add_argument_group("what to erase (an entry must match every filter)")
    for name in FILTERS:
        filters.add_argument(f"--{name}", action=_Once, metavar=name.upper(), help=_HELP[name])
    filters.add_argument("--pinned", action="store_true", help="with --model: its pinned entries too")
    filters.add_argument("--all", action="store_true", help="everything")
    add_target_arguments(parser)


def run(args: argparse.Namespace) -> None:
    if args.credential == "-":
        args.credential = sys.stdin.readline().strip()
    filters = {name: getattr(args, name) for name in (*FILTERS, "pinned", "all")}
    filters = {name: value for name, value in filters.items() if value not in (None, False)}
    report = ask(args, "purge", "purged", lambda store: purge_and_report(store, **filters), filters)
    counts = report["layers"].items()
    layers = ", ".join(f"{count:,} {layer}" for layer, count in counts if layer not in Layer.AUXILIARY)
    purged = f"{report['purged']:,}" + (f" ({layers})" if layers else "")
    place = target_url(args) or store_name(settings_from(args).store)
    text = f"Purged {purged} from {place}"
    if spared := report.get("pinned_spared"):
        text += f"\nSpared {spared:,} pinned. Add --pinned to erase those too."
    print_result(args, report, text)
