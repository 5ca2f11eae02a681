"""`rehit import --faq`: pins the rows of a table of questions and answers."""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from rehit.cli.common import opened_store, print_json, progress_bar, settings_from
from rehit.core.entry import INTERNAL_TAG
from rehit.core.errors import ConfigError, MissingExtraError, RehitError
from rehit.core.extras import needs_extra
from rehit.semantic.faq.rows import ANY
from rehit.semantic.options import upstream_model

if TYPE_CHECKING:
    from rehit.semantic.embedders.base import Embedder

_EMBED_FROM = 200  # with fewer rows, the gateway embeds them quickly and the import loads no model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("with --faq")
    group.add_argument(
        "--model", action="append", metavar="NAME", help="whose requests the rows answer; '*' is any"
    )
    group.add_argument(
        "--tenant", action="append", metavar="NAME", help="a tenant or group that gets the rows (all)"
    )
    group.add_argument(
        "--system", metavar="TEXT", help="the one system prompt that the rows answer under (any)"
    )
    group.add_argument("--tag", action="append", metavar="TAG", help="a label to purge the rows by")
    group.add_argument("--encoding", metavar="NAME", help="for a file that is not Unicode, such as cp1252")
    group.add_argument("--embedder", dest="setting_embedder", metavar="NAME", help="the gateway's (MiniLM)")


def run(args: argparse.Namespace, path: Path) -> None:
    from rehit.semantic.faq.importing import PinScope, pin_rows, read_faq
    from rehit.semantic.faq.superseded import drop_superseded

    if not args.model:
        raise ConfigError("--faq needs --model: the model whose requests the rows answer, or '*' for any")
    if any(not name.strip() for name in (*args.model, *(args.tenant or ()), *(args.tag or ()))):
        raise ConfigError("--model, --tenant and --tag cannot be empty")
    if any(tag.startswith(INTERNAL_TAG) for tag in args.tag or ()):
        raise ConfigError(f"--tag may not start with {INTERNAL_TAG}")
    tenants, models, tags = (
        tuple(dict.fromkeys(names)) for names in (args.tenant or [ANY], args.model, args.tag or ())
    )
    pin_scope = PinScope(tenants, models, ANY if args.system is None else args.system, tags)
    answers = read_faq(path, args.encoding)
    with opened_store(args, must_last=True) as store, progress_bar() as progress:
        embedder = _embedder(settings_from(args).embedder) if len(answers) >= _EMBED_FROM else None
        task = progress.add_task("Pinning", total=len(answers))
        entries = pin_rows(store, answers, pin_scope, embedder, lambda count: progress.advance(task, count))
        replaced = drop_superseded(store, answers, pin_scope)
    if args.json:
        print_json({"imported": len(answers), "entries": entries, "replaced": replaced})
        return
    audience = "every tenant" if ANY in tenants else ", ".join(tenants)
    print(
        f"Pinned {len(answers):,} rows for {audience}"
        + (f", in place of {replaced:,} cached answers" if replaced else "")
    )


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
