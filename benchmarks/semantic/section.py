"""The semantic cache's verdicts, and its section of the page."""

from statistics import fmean

from benchmarks.report import at_least, at_most, table
from benchmarks.semantic import judging, look_up
from benchmarks.semantic.in_process import Tally
from benchmarks.semantic.traffic import SWITCHED

BUDGET = 0.02
# The target for banking77 is release 0.1.0's mean.
LEAST_HITS = {"support-answers": 0.70, "short-answers": 0.65, "banking77": 0.519}


def report(found: dict) -> str:
    runs = {name: [found["served"][name], *orders] for name, orders in found["orders"].items()}
    tallies = {name: [Tally(*run["tally"]) for run in each] for name, each in runs.items()}
    wrong_after_switch = max(tally.wrong for tally in tallies["switch"])
    _check_streams(runs, tallies)
    at_most(f"Wrong hits in {SWITCHED:,} requests after a switch", wrong_after_switch, 5, "d")
    _check_pairs_and_speed(found)
    rows = [
        (
            name,
            f"{Tally(*found['served'][name]['tally']).hit_rate:.1%}",
            f"{min(tally.hit_rate for tally in tallies[name]):.1%}",
            f"{max(tally.error for tally in tallies[name]):.2%}",
            f"{found['served'][name]['waited']:.0%}",
        )
        for name in (*LEAST_HITS, "few-paraphrases")
    ]
    peers = {name: [Tally(*tally) for tally in each] for name, each in found["peers"].items()}
    threshold, vcache = (
        max(tally.hit_rate for tally in peers[name] if tally.error <= BUDGET)
        for name in ("Cosine threshold", "vCache's rule")
    )
    shares = [
        (name, f"{wrong:.1%}", f"{right:.1%}") for name, (wrong, right) in found["pairs"]["shares"].items()
    ]
    judge, (embedding, whole) = found["judge"], found["speed"]["budget"]
    return f"""
{table(("Stream", "Hits", "Hits, at worst", "Wrong hits, at worst", "Waited for a judge"), rows)}

Every run is plain `--semantic` from a cold cache, with an error budget of {BUDGET:.0%}. **The judge is simulated**: it follows the labels and errs
in 5% of cases, the same way when asked again. A hit is wrong if its answer was written for another label or names another entity.
"Hits" and "Waited" are through the real gateway; "at worst" adds {len(found["orders"]["switch"])} orders run in process. The method's constants were chosen on these streams.

support-answers (Bitext) and short-answers (TruthfulQA paraphrases, from vijilAI) hold a model's own answers, and are far richer in paraphrases
than ordinary traffic. few-paraphrases thins out short-answers and adds MT-Bench-101's first turns. After a switch to {SWITCHED:,} PAWS sentences
(Google) and their near-duplicates, the worst run has {wrong_after_switch} wrong hits.

banking77 gets one canned text for each label, from an upstream that cannot judge. With the same vectors and budget, the best cosine threshold
in hindsight serves {threshold:.1%} of it, and vCache's rule, written from its description, {vcache:.1%}. GPTCache 0.1.44 with its defaults gives {peers["GPTCache, its defaults"][0]}.

As a real judge, {judging.MODEL.partition("/")[2]} passes {judge["passed_wrong"]} of {judge["wrong_pairs"]} wrong answers and fails {judge["failed_right"]} of {judge["right_pairs"]} right ones, on neighbouring questions
of short-answers. Labels say whether two questions paraphrase one original, so some "wrong" answers do answer the question.

{table(("Guards alone, at `--similarity 0.8`", "Look-alikes served", "Paraphrases served"), shares)}

All but PAWS are model-written and model-labelled. The guards were written with near-misses.jsonl and look-alikes.txt in view, and only one
rule came from near-misses-2.jsonl, so that is the fairer figure.

A look-up among {look_up.ENTRIES:,} entries, most of them random blends of real vectors, takes {whole * 1000:.1f} ms, of which embedding the question takes {embedding * 1000:.1f} ms.
"""


def _check_streams(runs: dict[str, list[dict]], tallies: dict[str, list[Tally]]) -> None:
    for name, least in LEAST_HITS.items():
        served, *orders = (tally.hit_rate for tally in tallies[name])
        at_least(f"{name}: hits through the gateway", served, least, ".1%")
        at_least(f"{name}: mean hits of {len(orders)} orders", fmean(orders), least, ".1%")
    for name in (*LEAST_HITS, "few-paraphrases"):
        at_most(f"{name}: wrong hits, at worst", max(tally.error for tally in tallies[name]), BUDGET, ".2%")
    real = runs["support-answers"] + runs["short-answers"]
    at_most("First hit on real answers, at worst", max(run["first_hit"] for run in real), 100, "d")
    at_most("Judge calls for each hit, at worst", max(run["calls_a_hit"] for run in real), 1.4)
    extra_calls = max(run["extra_calls"] for run in runs["few-paraphrases"])
    at_most("few-paraphrases: requests judged beyond 1.4 a hit", extra_calls, 0.15, ".1%")


def _check_pairs_and_speed(found: dict) -> None:
    chats, (look_alikes, paraphrases) = Tally(*found["pairs"]["follow_ups"]), found["pairs"]["pinned"]
    at_most("near-misses-2 as pinned rows: look-alikes served", look_alikes, 0, "d")
    at_least("near-misses-2 as pinned rows: English paraphrases served", paraphrases, 0.7, ".0%")
    at_least("Follow-ups at 0.8: precision", 1 - chats.error, 0.98)
    at_least("Follow-ups at 0.8: recall", (chats.hits - chats.wrong) / chats.requests, 0.5)
    for mode in ("budget", "similarity"):
        embedding, whole = found["speed"][mode]
        at_most(f"Look-up among {look_up.ENTRIES:,} ÷ embedding, by {mode}", whole / embedding, 1.5)
