"""Writes the benchmark's figures."""

from statistics import fmean

from benchmarks.report import table, verdict, write_section
from benchmarks.semantic import judging, look_up
from benchmarks.semantic.in_process import Tally
from benchmarks.semantic.traffic import SWITCHED

BUDGET = 0.02
LEAST_HITS = {
    "support-answers": 0.70,
    "short-answers": 0.65,
    "banking77": 0.519,
}  # the last is release 0.1.0's


def write(figures: dict) -> None:
    shares = [
        (name, f"{wrong:.1%}", f"{right:.1%}") for name, (wrong, right) in figures["pairs"]["shares"].items()
    ]
    peers = {name: [Tally(*tally) for tally in tallies] for name, tallies in figures["peers"].items()}
    threshold, vcache = (
        max(tally.hit_rate for tally in peers[name] if tally.error <= BUDGET)
        for name in ("Cosine threshold", "vCache's rule")
    )
    write_section(
        "semantic",
        "Semantic cache",
        f"""
{_streams(figures)}

Every run is plain `--semantic`, from a cold cache, with a budget of {BUDGET:.0%}. **The judge is simulated**: it follows the
labels, and errs in 5% of cases, the same way when asked again. A hit is wrong if its answer was written for another label
or names another entity. One order goes through the real gateway; the others drive the same pipeline in process.
support-answers (Bitext) and short-answers (TruthfulQA paraphrases, from vijilAI) hold a model's own answer to each question,
and are far richer in paraphrases than ordinary traffic. banking77 (PolyAI) gets one canned text for each label from an
upstream that cannot judge, and its target is release 0.1.0's mean. The method's constants were chosen on these streams.

On banking77, with the same vectors and within {BUDGET:.0%}, the best cosine threshold in hindsight serves {threshold:.1%}, and vCache's
rule, written from its description, {vcache:.1%}. GPTCache 0.1.44 with its defaults gives {peers["GPTCache, its defaults"][0]}.

{_other_targets(figures)}

The stream with few paraphrases has one question for each label of short-answers, a second for a tenth of them, and
MT-Bench-101's first turns. The switch follows part of short-answers with PAWS sentences (Google), each with a near-duplicate
that needs another answer. The judge of the pinned rows does not err. Each follow-up chat is asked again in other words, and
in three ways that must miss. The look-up's time includes embedding its question; {look_up.ENTRIES - look_up.REAL:,} of the entries are random
blends of real vectors, and the index found the true nearest for {figures["speed"]["recall"]:.1%} of questions.

{table(("Pairs at `--similarity 0.8`, with the guards alone", "Look-alikes served", "Paraphrases served"), shares)}

All but PAWS are model-written and model-labelled. The guards were written with near-misses.jsonl and look-alikes.txt in view,
and only one rule came from near-misses-2.jsonl, so that is the fairer figure.

{_judge(figures["judge"])}

The pairs are questions of short-answers, each with the answer to its nearest earlier question at a cosine of {judging.MIN_COSINE} or more.
The prompt is the gateway's, and replies are greedy, in bf16. A label says whether two questions paraphrase one original, so
some "wrong" answers do answer the question.
""",
    )


def _streams(figures: dict) -> str:
    rows = []
    for name, least in LEAST_HITS.items():
        served, tallies = figures["served"][name], [Tally(*run["tally"]) for run in figures["orders"][name]]
        real, rates = Tally(*served["tally"]), [tally.hit_rate for tally in tallies]
        audited, low, high = served["audited"]
        is_met = fmean(rates) >= least and all(tally.error <= BUDGET for tally in (real, *tallies))
        rows.append(
            (
                name,
                f"≥ {least:.1%}",
                f"{fmean(rates):.1%} ({min(rates):.1%} to {max(rates):.1%})",
                f"{max(tally.error for tally in tallies):.2%}",
                real,
                f"{audited or 0:.1%} ({low:.1%} to {high:.1%})",
                f"{served['waited']:.0%}",
                verdict(is_met),
            )
        )
    hits = f"Hits in {len(tallies)} orders"
    return table(
        ("Stream", "Target", hits, "Wrong, at worst", "Through the gateway", "Its audits", "Waited", ""), rows
    )


def _other_targets(figures: dict) -> str:
    runs = {name: [figures["served"][name], *orders] for name, orders in figures["orders"].items()}
    real, few = runs["support-answers"] + runs["short-answers"], runs["few-paraphrases"]
    chats, (look_alikes, paraphrases) = Tally(*figures["pairs"]["follow_ups"]), figures["pairs"]["pinned"]
    at_most = [
        ("First hit on real answers, at worst", 100, max(run["first_hit"] for run in real), "d"),
        ("Judge calls for each hit, at worst", 1.4, max(run["calls_a_hit"] for run in real), ".2f"),
        (
            "Few paraphrases: wrong hits, at worst",
            BUDGET,
            max(Tally(*run["tally"]).error for run in few),
            ".1%",
        ),
        (
            "Few paraphrases: requests judged beyond 1.4 a hit",
            0.15,
            max(run["extra_calls"] for run in few),
            ".1%",
        ),
        (
            f"Wrong hits in {SWITCHED:,} requests after a switch",
            5,
            max(run["tally"][2] for run in runs["switch"]),
            "d",
        ),
        ("near-misses-2 as pinned rows: look-alikes served", 0, look_alikes, "d"),
    ]
    at_least = [
        ("near-misses-2 as pinned rows: English paraphrases served", 0.7, paraphrases, ".0%"),
        ("Follow-ups at 0.8: precision", 0.98, 1 - chats.error, ".2f"),
        ("Follow-ups at 0.8: recall", 0.5, (chats.hits - chats.wrong) / chats.requests, ".2f"),
    ]
    for mode in ("budget", "similarity"):
        embedding, whole = figures["speed"][mode]
        at_most.append(
            (f"Look-up among {look_up.ENTRIES:,} ÷ embedding, by {mode}", 1.5, whole / embedding, ".2f")
        )
    rows = [
        (name, f"≤ {limit:{form}}", f"{got:{form}}", verdict(got <= limit))
        for name, limit, got, form in at_most
    ]
    rows += [
        (name, f"≥ {limit:{form}}", f"{got:{form}}", verdict(got >= limit))
        for name, limit, got, form in at_least
    ]
    return table(("Measure", "Target", "Measured", ""), rows)


def _judge(rates: dict) -> str:
    rows = [
        (
            what,
            f"{rates[errors]} of {rates[total]}",
            f"{rates[rate]:.0%}",
            "{:.0%} to {:.0%}".format(*rates[f"{rate}_interval"]),
        )
        for what, errors, total, rate in (
            ("Wrong answers passed", "passed_wrong", "wrong_pairs", "false_yes"),
            ("Right answers failed", "failed_right", "right_pairs", "false_no"),
        )
    ]
    return table((f"{judging.MODEL} as the judge", "Pairs", "Rate", "95% interval"), rows)
