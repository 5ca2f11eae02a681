"""`rehit stats`: shows hits, misses and savings."""

import argparse
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import urlencode

from rich.console import Console
from rich.table import Table

from rehit.admin.history import GROUPINGS, read_history
from rehit.admin.stats import read_stats
from rehit.cli.common import print_json
from rehit.cli.remote import add_target_arguments, ask
from rehit.core.units import format_size

_COLUMNS_PER_TABLE = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--since", metavar="TIME", help="show this much history, such as 7d")
    parser.add_argument("--by", metavar="LABEL", help=f"group the history by {', '.join(GROUPINGS)} (day)")
    add_target_arguments(parser)


def run(args: argparse.Namespace) -> None:
    if args.since is not None or args.by is not None:
        _show_history(args)
        return
    stats = ask(args, "stats", "layers", read_stats)
    if args.json:
        print_json(stats)
        return
    console = _console()
    columns = [("all", stats), *(stats["layers"].items() if len(stats["layers"]) > 1 else ())]
    for start in range(0, len(columns), _COLUMNS_PER_TABLE):
        if start:
            console.print()
        console.print(_table(dict(columns[start : start + _COLUMNS_PER_TABLE])))
    for line in _notes(stats):
        console.print(line)


def _show_history(args: argparse.Namespace) -> None:
    query = {name: value for name in ("since", "by") if (value := getattr(args, name)) is not None}
    history = ask(args, f"history?{urlencode(query)}", "rows", lambda store: read_history(store, **query))
    if args.json:
        print_json(history)
        return
    if not (rows := history["rows"]):
        print(f"No requests since {history['since']}")
        return
    labels = [name for name in rows[0] if name in (*GROUPINGS, "name")]
    table = Table(*labels, box=None, caption=f"Since {history['since']} (UTC)", caption_justify="left")
    for name in _outcome_cells(rows[0]):
        table.add_column(name, justify="right")
    for row in rows:
        # A label is a caller's text, which must not steer the terminal.
        shown = ("".join(c if c.isprintable() else "?" for c in row[name] or "-") for name in labels)
        table.add_row(*shown, *_outcome_cells(row).values())
    _console().print(table)


def _console() -> Console:
    return Console(markup=False, highlight=False, emoji=False, width=1000)  # no figure is cut short to fit


def _table(columns: Mapping[str, Mapping[str, Any]]) -> Table:
    table = Table("", box=None)
    for name in columns:
        table.add_column(name, justify="right")
    cells = [_cells(figures) for figures in columns.values()]
    for label in cells[0]:
        table.add_row(label, *(column[label] for column in cells))
    return table


def _outcome_cells(figures: Mapping[str, Any]) -> dict[str, str]:
    rate = figures["hit_rate"]
    return {
        **{name: f"{figures[name]:,}" for name in ("requests", "hits", "misses", "bypassed")},
        "hit rate": "-" if rate is None else f"{rate:.1%}",
        "tokens saved": f"{figures['tokens_saved']:,}",
        "money saved": _money(figures["money_saved"], figures["unpriced_tokens_saved"]),
        "money spent": _money(figures["money_spent"], figures["unpriced_calls"]),
    }


def _cells(figures: Mapping[str, Any]) -> dict[str, str]:
    return {
        **_outcome_cells(figures),
        "entries": f"{figures['entries']:,}",
        "size": format_size(figures["bytes"]),
        "seconds saved": f"{figures['seconds_saved']:,.1f}",
        **{
            f"{outcome} ms, p50 / p95": f"{times['p50']:g} / {times['p95']:g}" if times else "-"
            for outcome, times in figures["latency_ms"].items()
        },
    }


def _money(amount: float | None, unpriced: int) -> str:
    if amount is None:
        return "unknown"
    return f"{amount:,.4f}" + (" + unknown" if unpriced else "")


def _notes(stats: Mapping[str, Any]) -> Iterator[str]:
    for title, counts in (
        ("Hits", stats["hits_by_match"]),
        ("Misses", stats["misses_by_reason"]),
        ("Bypassed", stats["bypassed_by_reason"]),
        ("Bypassed, by route", stats["bypassed_by_route"]),
        ("Hits that looser settings would have given", stats["hits_forgone"]),
        ("Upstream failures", stats["upstream_failures"]),
        ("Background calls", stats["background_calls"]),
    ):
        if counts:
            yield f"{title}: {_listed(counts)}"
    if stats["tokens_overhead"]:
        tokens, money = stats["tokens_overhead"], _money(stats["money_overhead"], 0)
        yield f"Savings are net of audits, judges and refreshes, which took {tokens:,} tokens ({money})."
    read, written = stats["provider_cache"]["tokens_read"], stats["provider_cache"]["tokens_written"]
    if read or written:
        yield f"Upstream's prompt cache: {read:,} tokens read, {written:,} written"
    semantic = stats["semantic"]
    if semantic["tenants"] or semantic["audits"] or semantic["look_ups"]:
        yield from _semantic(semantic)
    if shadow := stats.get("shadow"):
        yield "Shadow mode: {would_hit:,} would have hit, {would_miss:,} would have missed".format(**shadow)
        for match, verdicts in shadow["answers"].items():
            yield f"  real answers beside the {match} hits: {_listed(verdicts)}"
    if stats["unpriced_tokens_saved"] or stats["unpriced_calls"]:
        yield "Money is unknown for models with no list price. Give theirs under [prices] in rehit.toml."


def _semantic(semantic: Mapping[str, Any]) -> Iterator[str]:
    state = "Semantic matching (still learning)" if semantic["learning"] else "Semantic matching"
    low, high = semantic["audited_error_interval"]
    if semantic["audits"]:
        error = f"{semantic['audited_error']:.1%} wrong ({low:.1%} to {high:.1%})"
        yield f"{state}: {error} in {semantic['audits']:,} audits"
    else:
        yield f"{state}: no audits yet"
    if semantic["look_ups"]:
        money = "" if semantic["net_money"] is None else f" and {semantic['net_money']:,.4f} in money"
        yield "  {hits:,} hits in {look_ups:,} look-ups; {waited_share:.0%} waited for the judge".format(
            **semantic
        )
        yield f"  saved, less checks and audits: {semantic['net_tokens']:,} tokens{money}"
    if semantic["advice"]:
        yield f"  {semantic['advice']}"


def _listed(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in sorted(counts.items(), key=lambda item: -item[1]))
