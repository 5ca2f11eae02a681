"""Writes the benchmark's figures and plot."""

from itertools import zip_longest
from statistics import fmean

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from benchmarks.report import ROOT, table, verdict, write_section
from benchmarks.semantic import look_up, sampling
from benchmarks.semantic.in_process import Tally
from benchmarks.semantic.parts import DRIFT_ROW, ONE_OFFS, ORDERS, ROWS

LEAST_HITS = (0.33, 0.43, 0.55, 0.30, 0.30)  # for each of ROWS
BUDGETS = (0.01, 0.02, 0.05)


def write(figures: dict) -> None:
    orders = [[Tally(*tally) for tally in row] for row in figures["orders"]]
    peers = {name: [Tally(*tally) for tally in tallies] for name, tallies in figures["peers"].items()}
    _plot(orders, peers)
    shares = [
        (name, f"{wrong:.1%}", f"{right:.1%}") for name, (wrong, right) in figures["pairs"]["shares"].items()
    ]
    verdicts = [
        (kind, f"{wrong} of {total} ({wrong / total:.0%})")
        for kind, (wrong, total) in figures["judge"].items()
    ]
    write_section(
        "semantic",
        "Semantic cache",
        f"""
{_budgets(orders, figures["served"])}

The stream is 6,000 banking77 questions (PolyAI, CC BY 4.0), from a cold cache with the default settings. Audits
count as misses, and a hit is wrong if it was stored for another label. *Fixed* answers are one text for each label.
*Reworded* ones are any of three model-written wordings, between a random greeting and closing. In *framed* ones only
the label's few words tell answers apart. One order of each other row goes through the real gateway, back to back from an
instant upstream. The many orders drive the same classes in process, with remembered embeddings and their own audit
draws, and 19 of 20 should be within budget. The method's constants were chosen on this data.

{_other_targets(figures)}

The one-offs are MT-Bench-101 first turns and PAWS sentences (Google), sent through the gateway after the {DRIFT_ROW[1]:.0%}
run. Each follow-up chat is stored in a namespace of its own, asked again in other words, and asked in three ways that
must miss: alone, after another first turn, and with another follow-up. The look-up's time includes embedding its
question; {look_up.ENTRIES - look_up.REAL:,} of the entries are random blends of real vectors, and the index found the true
nearest for {figures["speed"]["recall"]:.1%} of questions.

{_rivals(orders, peers)}

![Hits against errors](images/semantic.png)

All run on one order with the same MiniLM vectors, and the rivals are told which answers are equal. GPTCache 0.1.44
itself, with its default threshold, store and size, served {peers["GPTCache, its defaults"][0]}. vCache's rule is
written from its description, and swept over its δ.

{table(("Pairs at `--similarity 0.8`", "Look-alikes served", "Paraphrases served"), shares)}

The first two sets are model-written and model-labelled, and both were in view while the guards were written. PAWS
rearranges long sentences, which the guards often miss, and is harsher on paraphrases.

{table(("The local judge, on two answers alone", "Errors"), verdicts)}

These are {sampling.MODEL}'s answers to near-misses.jsonl, at temperature {sampling.TEMPERATURE} and up to {sampling.MAX_TOKENS} tokens.
The labels come from the questions, and no one read the answers. So small a model often contradicts itself, so the
first rate is an upper bound on the judge's own error.
""",
    )


def _budgets(orders: list[list[Tally]], served: list) -> str:
    rows = []
    for (wording, budget), least, tallies, run in zip_longest(ROWS, LEAST_HITS, orders, served):
        rates = [tally.hit_rate for tally in tallies]
        within = sum(tally.error <= budget for tally in tallies)
        is_met = fmean(rates) >= least and within >= 0.95 * len(tallies)
        through_gateway = ("not run", "")
        if run is not None:
            real, audited, (low, high) = Tally(*run[0]), run[2], run[3]
            is_met = is_met and real.hit_rate >= least and real.error <= budget
            through_gateway = (real, f"{audited or 0:.1%} ({low:.1%} to {high:.1%})")
        is_partial = len(tallies) < ORDERS[wording]
        rows.append(
            (
                f"{wording.capitalize()}, {budget:.0%}",
                f"≥ {least:.0%}",
                f"{fmean(rates):.1%} ({min(rates):.1%} to {max(rates):.1%})",
                f"{fmean(tally.error for tally in tallies):.2%}",
                f"{within} of {len(tallies)}",
                *through_gateway,
                verdict(is_met)
                + (f"; only {len(tallies)} of {ORDERS[wording]} orders run" if is_partial else ""),
            )
        )
    header = (
        "Answers, budget",
        "Target",
        "Hits",
        "Wrong",
        "Orders within budget",
        "Through the gateway",
        "Its audits",
        "",
    )
    return table(header, rows)


def _other_targets(figures: dict) -> str:
    drift, chats = (
        Tally(*figures["served"][ROWS.index(DRIFT_ROW)][1]),
        Tally(*figures["pairs"]["follow_ups"]),
    )
    look_alikes, paraphrases = figures["pairs"]["shares"]["near-misses.jsonl"]
    precision, recall = 1 - chats.error, (chats.hits - chats.wrong) / chats.requests
    rows = [
        (f"Wrong hits in {ONE_OFFS:,} one-off questions", "≤ 5", drift.wrong, verdict(drift.wrong <= 5)),
        (
            "Near misses at 0.8: look-alikes served",
            "≤ 7%",
            f"{look_alikes:.0%}",
            verdict(look_alikes <= 0.07),
        ),
        (
            "Near misses at 0.8: paraphrases served",
            "≥ 80%",
            f"{paraphrases:.0%}",
            verdict(paraphrases >= 0.8),
        ),
        ("Follow-ups at 0.8: precision", "≥ 0.98", f"{precision:.2f}", verdict(precision >= 0.98)),
        ("Follow-ups at 0.8: recall", "≥ 0.5", f"{recall:.2f}", verdict(recall >= 0.5)),
    ]
    for mode in ("budget", "similarity"):
        embedding, whole = figures["speed"][mode]
        measured = f"{whole / embedding:.2f} ({whole * 1000:.2f} ms ÷ {embedding * 1000:.2f} ms)"
        name = f"Look-up among {look_up.ENTRIES:,} ÷ embedding, by {mode}"
        rows.append((name, "≤ 1.5", measured, verdict(whole <= 1.5 * embedding)))
    return table(("Measure", "Target", "Measured", ""), rows)


def _rivals(orders: list[list[Tally]], peers: dict[str, list[Tally]]) -> str:
    rows = [("rehit, online", *(f"{tallies[0].hit_rate:.1%}" for tallies in orders[:3]))]
    for name in ("Cosine threshold", "vCache's rule"):
        best = [
            max((tally.hit_rate for tally in peers[name] if tally.error <= budget), default=0)
            for budget in BUDGETS
        ]
        rows.append((f"{name}, the best in hindsight", *(f"{rate:.1%}" for rate in best)))
    return table(("Hits at an error of at most", *(f"{budget:.0%}" for budget in BUDGETS)), rows)


def _plot(orders: list[list[Tally]], peers: dict[str, list[Tally]]) -> None:
    figure = Figure(figsize=(7, 4.4), layout="constrained")
    axes = figure.subplots()
    series = {
        f"rehit, budget {budget:.0%}": tallies for budget, tallies in zip(BUDGETS, orders, strict=False)
    } | peers
    for name, tallies in series.items():
        shown = [tally for tally in tallies if tally.hits >= 100]
        style = "o" if name.startswith("rehit") else "s" if len(tallies) == 1 else ".-"
        axes.plot(
            [tally.error for tally in shown],
            [tally.hit_rate for tally in shown],
            style,
            label=name,
            markersize=4,
        )
    axes.set(
        xscale="log",
        xlabel="Wrong hits, of hits",
        ylabel="Hits, of requests",
        title="banking77 from a cold cache",
        ylim=(0, 1),
    )
    axes.set_xticks([0.005, *BUDGETS, 0.1, 0.2])
    axes.xaxis.set_major_formatter(lambda value, _: f"{value * 100:g}%")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.3)
    axes.legend(loc="upper left", fontsize="small")
    (ROOT / "docs" / "images").mkdir(exist_ok=True)
    figure.savefig(ROOT / "docs" / "images" / "semantic.png", dpi=120)
