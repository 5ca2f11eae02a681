"""A report's figures as tables of plain text, for the terminal and the page alike."""

from typing import NamedTuple

from rehit.replay.causes.findings import Causes
from rehit.replay.report import Advice, Curves, LayerReport, Report


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]


def layer_table(report: Report) -> Table:
    header = ["Layer", "Look-ups", "Hits", "Hit rate", "Tokens saved", "Money saved", "Time saved"]
    rows = [
        [
            layer.name,
            f"{layer.lookups:,}",
            f"{layer.hits:,}",
            f"{layer.hit_rate:.2%}",
            f"{layer.tokens_saved:,}",
            "–" if layer.money_saved is None else _money(layer.money_saved),
            "–" if layer.seconds_saved is None else _duration(layer.seconds_saved),
        ]
        for layer in report.layers
    ]
    return Table(header, rows)


def curve_table(curves: Curves, of_cost: bool = False) -> Table:
    runs = curves.runs if of_cost else [*curves.runs, *curves.belady]
    policies = list(dict.fromkeys(run.policy for run in runs))
    rates = {
        (run.capacity, run.policy): (run.cost_saved_rate or 0) if of_cost else run.hit_rate for run in runs
    }
    rows = [
        [f"{capacity:,}", *(f"{rates[capacity, policy]:.2%}" for policy in policies)]
        for capacity in sorted({run.capacity for run in runs})
    ]
    return Table([curves.unit.capitalize(), *policies], rows)


def has_costs(curves: Curves) -> bool:
    return any(run.cost_saved_rate for run in curves.runs)


def remarks(report: Report) -> list[str]:
    lines = [f"{layer.name}: {remark}" for layer in report.layers for remark in _remarks_on(layer)]
    skipped = [f"Rows skipped: {report.skipped_rows:,}."] if report.skipped_rows else []
    return [*map(printable, report.columns), *lines, *skipped, *report.notes]


def cause_lines(found: Causes) -> list[str]:
    """The causes of misses as text, with each fix on lines of its own."""
    if not found.requests:
        return ["No requests have been counted yet."]
    opening = f"{found.hit_rate:.1%} of {found.requests:,} requests hit."
    if not found.causes:
        return [f"{opening} No setting would have made a miss into a hit.", *found.notes]
    if found.hit_rate_if_fixed != found.hit_rate:
        opening += f" With every fix below, {found.hit_rate_if_fixed:.1%} would."
    lines = [opening, *found.notes]
    for number, cause in enumerate(found.causes, 1):
        costs = [f"{cause.misses:,} {'request' if cause.misses == 1 else 'requests'}"]
        costs += [f"{cause.tokens:,} tokens"] if cause.tokens else []
        costs += [f"costing {_money(cause.money)}"] if cause.money else []
        lines += ["", f"{number}. {printable(cause.title)}: {', '.join(costs)}", f"   {cause.detail}"]
        if cause.fix:
            above = " and those above" if any(each.fix for each in found.causes[: number - 1]) else ""
            lines += [f"   With this{above} in rehit.toml, {cause.hit_rate_after:.1%} would hit:", ""]
            lines += (f"     {printable(line)}".rstrip() for line in cause.fix.split("\n"))
    return lines


def printable(text: str) -> str:
    """Escapes characters that would be invisible or would control the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def config_text(advice: list[Advice]) -> str:
    """Ready to paste into rehit.toml."""
    lines = []
    for item in advice:
        lines.append(f"# {item.reason}")
        if item.setting:
            value = str(item.value).lower() if isinstance(item.value, bool) else f'"{item.value}"'
            lines.append(f"{item.setting} = {value}")
    return "\n".join(lines) or "# The defaults will do."


def _remarks_on(layer: LayerReport) -> list[str]:
    lines = [layer.note] if layer.note else []
    if layer.wrong_hits is not None and layer.hits:
        lines.append(f"{layer.wrong_hits:,} of {layer.hits:,} hits were wrong.")
    if layer.bypassed:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in layer.bypassed.items())
        lines.append(f"not cached: {reasons}.")
    if len(set(layer.hit_rate_by_ttl.values())) > 1:
        rates = ", ".join(f"{ttl} {rate:.1%}" for ttl, rate in layer.hit_rate_by_ttl.items())
        lines.append(f"hit rate by ttl: {rates}.")
    return lines


def _money(amount: float) -> str:
    if 0 < amount < 0.0001:
        return "< 0.0001"
    return f"{amount:,.2f}" if amount >= 1 else f"{amount:.4f}"


def _duration(seconds: float) -> str:
    if seconds >= 7200:
        return f"{seconds / 3600:,.1f} h"
    return f"{seconds / 60:.1f} min" if seconds >= 120 else f"{seconds:.1f} s"
