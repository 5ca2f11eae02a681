"""`rehit purge`: erases entries from every layer."""

import argparse
import sys

from rehit.admin.purging import FILTERS, purge, purge_report
from rehit.cli.common import opened_store, print_json, settings_from, store_name
from rehit.cli.remote import add_target_arguments, ask, target_url

_HELP = {
    "key": "one entry, by the key in Cache-Status",
    "tag": "entries with this tag",
    "namespace": "entries in this namespace",
    "model": "entries of this model",
    "tenant": "entries of this tenant, as `rehit inspect` shows it",
    "credential": "all that this API key has left; - reads it from standard input",
}


class _Once(argparse.Action):
    """Refuses a repeated filter, which would replace the first value and leave that value's entries."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        args: argparse.Namespace,
        value: object,
        option: str | None = None,
    ) -> None:
        if getattr(args, self.dest) is not None:
            parser.error(f"{option} can be given once; run a purge for each value")
        setattr(args, self.dest, value)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    filters = parser.add_argument_group("what to erase (an entry must match every filter)")
    for name in FILTERS:
        filters.add_argument(f"--{name}", action=_Once, help=_HELP[name])
    filters.add_argument("--all", action="store_true", help="everything")
    add_target_arguments(parser)


def run(args: argparse.Namespace) -> None:
    if args.credential == "-":
        args.credential = sys.stdin.readline().strip()
    filters = {name: getattr(args, name) for name in (*FILTERS, "all")}
    if url := target_url(args):
        report = ask(args, url, "purge", "purged", filters)
    else:
        with opened_store(args, must_exist=True) as store:
            report = purge_report(purge(store, **filters))
    if args.json:
        print_json(report)
        return
    layers = ", ".join(f"{count:,} {layer}" for layer, count in report["layers"].items())
    print(
        f"Purged {report['purged']:,}"
        + (f" ({layers})" if layers else "")
        + f" from {url or store_name(settings_from(args).store)}"
    )
