"""`rehit import`: reads an export, or pins a table of questions and answers."""

import argparse
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from rehit.admin.transfer import check_origin, import_store
from rehit.cli.common import add_store_arguments, opened_store, print_result, progress_bar, settings_from
from rehit.cli.table_options import add_table_arguments, table_options
from rehit.core.entry import INTERNAL_TAG
from rehit.core.errors import ConfigError, MissingExtraError, RehitError
from rehit.core.extras import needs_extra
from rehit.semantic.faq.rows import ANY
from rehit.semantic.options import upstream_model
from rehit.settings.cache import folder_of
from rehit.stores.identity import secret_from

if TYPE_CHECKING:
    from rehit.semantic.embedders.base import Embedder

_EMBED_FROM = 200  # with fewer rows, the gateway embeds them quickly and the import loads no model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("file", metavar="FILE", nargs="?", type=Path, help="what `rehit export` wrote")
    source.add_argument("--faq", metavar="FILE", type=Path, help="a table of questions and answers to pin")
    add_store_arguments(parser)
    faq = parser.add_argument_group("with --faq")
    add = faq.add_argument
    add("--model", action="append", metavar="NAME", help="the rows' model; `*` is any")
    add("--tenant", action="append", metavar="NAME", help="the rows' tenant or group (all)")
    add("--system", metavar="TEXT", help="the rows' system prompt (any)")
    add("--tag", action="append", metavar="TAG", help="a label to purge the rows by")
    add_table_arguments(faq)
    add("--embedder", dest="setting_embedder", metavar="NAME", help="the gateway's (MiniLM)")


def run(args: argparse.Namespace) -> None:
    if args.faq:
        _import_faq(args)
        return
    for name in ("model", "tenant", "system", "tag", "column", "skip_bad_rows"):
        if getattr(args, name, None):
            raise ConfigError(f"--{name.replace('_', '-')} goes with --faq")
    _check_before_creating(args)
    with opened_store(args, must_last=True) as store:
        counts = import_store(store, args.file)
    left_out = [
        f"{count:,} {name.replace('_', ' ')}"
        for name, count in counts.items()
        if count and name != "imported"
    ]
    note = f"; left out {', '.join(left_out)}" if left_out else ""
    print_result(args, counts, f"Imported {counts['imported']:,} entries{note}")


def _check_before_creating(args: argparse.Namespace) -> None:
    """Checks the export's secret first, since a new store is tied to the secret it is opened with."""
    folder = folder_of(settings_from(args).store)
    if text := os.environ.get("REHIT_SECRET", "").strip():
        check_origin(args.file, secret_from(text))
    elif folder and not (folder / "secret").exists():
        check_origin(args.file, None)


def _import_faq(args: argparse.Namespace) -> None:
    from rehit.semantic.faq.importing import PinScope, drop_superseded, pin_rows, read_faq

    if not args.model:
        raise ConfigError("--faq needs --model: the model whose requests the rows answer, or '*' for any")
    if any(not name.strip() for name in (*args.model, *(args.tenant or ()), *(args.tag or ()))):
        raise ConfigError("--model, --tenant and --tag cannot be empty")
    if any(tag.startswith(INTERNAL_TAG) for tag in args.tag or ()):
        raise ConfigError(f"--tag may not start with {INTERNAL_TAG}")
    given = args.tenant or [ANY], args.model, args.tag or ()
    tenants, models, tags = (tuple(dict.fromkeys(names)) for names in given)
    pin_scope = PinScope(tenants, models, ANY if args.system is None else args.system, tags)
    with table_options(args) as table:
        answers = read_faq(args.faq, table)
    with opened_store(args, must_last=True) as store, progress_bar() as progress:
        embedder = _embedder(settings_from(args).embedder) if len(answers) >= _EMBED_FROM else None
        task = progress.add_task("Pinning", total=len(answers))
        entries = pin_rows(store, answers, pin_scope, embedder, lambda count: progress.advance(task, count))
        replaced = drop_superseded(store, answers, pin_scope)
    audience = "every tenant" if ANY in tenants else ", ".join(tenants)
    instead = f", in place of {replaced:,} cached answers" if replaced else ""
    counts = {"imported": len(answers), "entries": entries, "replaced": replaced}
    print_result(args, counts, f"Pinned {len(answers):,} rows for {audience}{instead}")


def _embedder(name: str) -> "Embedder | None":
    try:
        with needs_extra("semantic", "Embedding"):
            from rehit.semantic.embedders.factory import open_embedder
        return open_embedder("" if upstream_model(name) else name)
    except MissingExtraError:
        return None  # the rows still answer their exact questions
    except RehitError as error:
        print(f"rehit: {error}. A gateway with --semantic will embed the rows itself.", file=sys.stderr)
        return None
