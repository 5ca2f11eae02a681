"""A report as one HTML page that needs nothing else: no script, font or image from anywhere."""

import math
from html import escape

from rehit.replay.report import Curves, Report, Run
from rehit.replay.tables import Table, cause_lines, config_text, curve_table, has_costs, layer_table, remarks

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 560, 320, 48, 28, 12, 44
_COLOURS = ("#7a8699", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#3b5bdb", "#d55e00", "#8d6e63")

_STYLE = """
:root { color-scheme: light dark; --line: #8884; --dim: #7b8494; }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 1180px; margin: 2rem auto; padding: 0 1rem; }
h1 { font-size: 1.6rem; margin-bottom: 0; } h2 { font-size: 1.15rem; margin: 2.2rem 0 .4rem; }
p, ul { color: var(--dim); margin: .4rem 0; overflow-wrap: anywhere; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; font-size: 14px; width: 100%; }
th, td { padding: .35rem .5rem; text-align: right; border-bottom: 1px solid var(--line); }
th:first-child, td:first-child { text-align: left; }
pre { background: #8881; padding: 1rem; border-radius: 8px; white-space: pre-wrap; }
.pair { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(100%, 500px), 1fr)); gap: 1.5rem;
  align-items: center; }
.pair :is(th, td) { padding: .35rem .25rem; font-size: 13px; }
.wide { overflow-x: auto; } figure { margin: 0; } figcaption { text-align: center; font-size: 13px; }
figcaption span { margin: 0 .4rem; white-space: nowrap; }
svg { width: 100%; } svg text { fill: var(--dim); font-size: 12px; } svg .grid { stroke: var(--line); }
"""


def render_page(report: Report, title: str) -> str:
    parts = [
        f"<h1>What rehit would save</h1><p>{escape(title)}: {report.requests:,} requests</p>",
        "<h2>By layer, with no size limit</h2>",
        _table(layer_table(report)),
        "<ul>" + "".join(f"<li>{escape(line)}</li>" for line in remarks(report)) + "</ul>",
    ]
    if report.causes:
        text = "\n".join(cause_lines(report.causes))
        parts.append(f"<h2>Causes of misses</h2><pre>{escape(text)}</pre>")
    parts.append(f"<h2>Recommended rehit.toml</h2><pre>{escape(config_text(report.recommended))}</pre>")
    for layer in report.layers:
        if curves := layer.curves:
            for of_cost in (False, True) if has_costs(curves) else (False,):
                what = "share of cost saved" if of_cost else "hit rate"
                parts += (
                    f"<h2>{escape(layer.name.capitalize())}: {what} by size</h2><p>{escape(curves.note)}</p>",
                    f'<div class="pair">{_plot(curves, of_cost)}{_table(curve_table(curves, of_cost))}</div>',
                )
    parts.append(
        "<p>The ceiling is a cache with no limit. Belady's rule knows the future: no policy hits more.</p>"
    )
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>rehit replay: {escape(title)}</title><style>{_STYLE}</style></head>\n<body>\n"
        + "\n".join(parts)
        + "\n</body></html>\n"
    )


def _table(table: Table) -> str:
    def line(cells: list[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    rows = "".join(line(row, "td") for row in table.rows)
    return f'<div class="wide"><table>{line(table.header, "th")}{rows}</table></div>'


def _plot(curves: Curves, of_cost: bool) -> str:
    def rate(run: Run) -> float:
        return (run.cost_saved_rate or 0) if of_cost else run.hit_rate

    runs = curves.runs if of_cost else [*curves.runs, *curves.belady]
    sizes = sorted({run.capacity for run in runs})
    highest = max(*map(rate, runs), 0 if of_cost else curves.ceiling, 0.01)
    step = next(step for step in (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2) if highest <= 5.001 * step)
    num_steps = math.ceil(highest / step - 1e-9)

    def x(size: int) -> float:
        along = math.log(size / sizes[0]) / math.log(sizes[-1] / sizes[0]) if len(sizes) > 1 else 0.5
        return round(_LEFT + along * (_WIDTH - _LEFT - _RIGHT), 1)

    def y(share: float) -> float:
        return round(_HEIGHT - _BOTTOM - share / (num_steps * step) * (_HEIGHT - _TOP - _BOTTOM), 1)

    def level(share: float, attributes: str) -> str:
        return f'<path d="M{_LEFT} {y(share)}H{_WIDTH - _RIGHT}" {attributes}/>'

    marks, legend = [], []
    for share in (step * number for number in range(num_steps + 1)):
        marks.append(level(share, 'class="grid"'))
        marks.append(f'<text x="{_LEFT - 8}" y="{y(share) + 4}" text-anchor="end">{share * 100:.3g}%</text>')
    marks += (
        f'<text x="{x(size)}" y="{_HEIGHT - 26}" text-anchor="middle">{size:,}</text>' for size in sizes
    )
    marks.append(f'<text x="{_WIDTH / 2}" y="{_HEIGHT - 6}" text-anchor="middle">{curves.unit}</text>')
    for number, policy in enumerate(dict.fromkeys(run.policy for run in runs)):
        is_bound = any(run.policy == policy for run in curves.belady)
        colour = "currentColor" if is_bound else _COLOURS[number % len(_COLOURS)]
        own = [run for run in runs if run.policy == policy]
        points = " ".join(f"{x(run.capacity)},{y(rate(run))}" for run in own)
        look = 'stroke-dasharray="6 4"' if is_bound else f'stroke-width="{3 if policy == "auto" else 1.5}"'
        marks.append(f'<polyline points="{points}" fill="none" stroke="{colour}" {look}/>')
        marks += (
            f'<circle cx="{x(run.capacity)}" cy="{y(rate(run))}" r="3" fill="{colour}">'
            f"<title>{escape(policy)}, {run.capacity:,}: {rate(run):.2%}</title></circle>"
            for run in own
        )
        legend.append(
            f'<span><b style="color:{colour}">{"╍" if is_bound else "━"}</b> {escape(policy)}</span>'
        )
    if not of_cost:
        marks.append(level(curves.ceiling, 'stroke="currentColor" stroke-dasharray="1 3"'))
        legend.append(f"<span>┈ ceiling {curves.ceiling:.2%}</span>")
    return (
        f'<figure><svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="Each policy by size">'
        f"{''.join(marks)}</svg><figcaption>{' '.join(legend)}</figcaption></figure>"
    )
