"""`rehit import`: reads an export, or pins a table of questions and answers."""

import argparse
import os
from pathlib import Path

from rehit.admin.transfer import check_origin, import_store
from rehit.cli import faq
from rehit.cli.common import add_store_arguments, opened_store, print_json, settings_from
from rehit.core.errors import ConfigError
from rehit.settings.cache import folder_of
from rehit.stores.identity import secret_from


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("file", metavar="FILE", nargs="?", type=Path, help="what `rehit export` wrote")
    source.add_argument("--faq", metavar="FILE", type=Path, help="a table of questions and answers to pin")
    add_store_arguments(parser)
    faq.add_arguments(parser)


def run(args: argparse.Namespace) -> None:
    if args.faq:
        faq.run(args, args.faq)
        return
    for name in ("model", "tenant", "system", "tag"):
        if getattr(args, name, None):
            raise ConfigError(f"--{name} goes with --faq")
    _check_before_creating(args)
    with opened_store(args, must_last=True) as store:
        counts = import_store(store, args.file)
    if args.json:
        print_json(counts)
        return
    left_out = [
        f"{count:,} {name.replace('_', ' ')}"
        for name, count in counts.items()
        if count and name != "imported"
    ]
    print(
        f"Imported {counts['imported']:,} entries" + (f"; left out {', '.join(left_out)}" if left_out else "")
    )


def _check_before_creating(args: argparse.Namespace) -> None:
    """Checks the export's secret first, since a new store is tied to the secret it is opened with."""
    folder = folder_of(settings_from(args).store)
    if text := os.environ.get("REHIT_SECRET", "").strip():
        check_origin(args.file, secret_from(text))
    elif folder and not (folder / "secret").exists():
        check_origin(args.file, None)
