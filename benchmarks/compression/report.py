"""The study's main figures for the page, and its targets and full table for the terminal."""

from statistics import fmean, stdev
from typing import Any

from benchmarks.compression import study as s
from benchmarks.compression.study import KEEP, TIGHT, Study, key_of
from benchmarks.report import ROOT, check, table, write_section
from rehit.kv.evaluation.plot import save_plot
from rehit.kv.evaluation.quality import PassageResult
from rehit.kv.evaluation.speed import Speed
from rehit.kv.evaluation.summary import HEADER, Row, Tally, summarise
from rehit.kv.evaluation.tasks import FACTS_PER_CONTEXT, PROSE_CONTINUATION
from rehit.kv.planning import VALUE_BYTES

_BITS = 8 * VALUE_BYTES[s.DTYPE]

PassageResults = list[dict[str, PassageResult]]
Target = tuple[str, str, str, bool]  # what, the goal, the figure, and whether it is met


def write_report(study: Study) -> None:
    versions = study.peer_versions()  # first, so that a broken peer wastes no work
    prose, code, controls, speeds = study.prose(), study.code(), study.controls(), study.speeds()
    rows = {}
    for method, keep in [("full", None), *s.BUDGETS]:
        key = key_of(method, keep)
        on_prose, on_code = [each[key] for each in prose], [each[key] for each in code]
        timed = speeds[key]
        rows[key] = summarise(method, keep, timed["shared_bytes"], on_prose, on_code, Speed(*timed["speed"]))
    picture = ROOT / "docs" / "images" / "compression.png"
    picture.parent.mkdir(exist_ok=True)
    save_plot(list(rows.values()), f"SmolLM2-135M-Instruct, contexts of {s.TOKENS:,} tokens", picture)

    peer_rows, peer_target = _beside_kvpress(prose, study.peer_quality(), study.peer_speeds())
    anchors, engine = study.anchors(), study.engine()
    print(table(HEADER, (row.cells() for row in rows.values())))
    print(
        f"Dropping tokens at random gives a KL of {_mean_kl(controls, 'random'):.4f} at a keep of {KEEP}, "
        f"and {_mean_kl(controls, 'random, as stopwords'):.4f} at the size that stopwords reaches."
    )
    for what, goal, figure, is_met in (
        *_budget_targets(rows, prose),
        _anchor_target(anchors),
        _aqua_target(rows, controls),
        *_recall_targets(rows),
        peer_target,
        _engine_target(engine),
    ):
        check(what, figure, goal, is_met)
    cells = [dict(zip(HEADER, row.cells(), strict=True)) for row in rows.values() if row.keep in (None, KEEP)]
    losses = [fmean(each[name] for each in anchors) for name in ("anchors", "streaming")]
    gains = {length: sides["pruned"] / sides["whole"] for length, sides in engine.items()}
    write_section(
        "compression", "KV compression", _page(cells, peer_rows, versions["kvpress"], losses, gains)
    )


def _page(
    cells: list[dict[str, str]],
    peer_rows: list[list[str]],
    kvpress: str,
    losses: list[float],
    gains: dict[str, float],
) -> str:
    shown = (
        "Method",
        "Bytes a token",
        "KL",
        "Facts, question seen",
        "Facts, asked later",
        "Code loss",
        "Prefill, s",
        "Tokens/s",
    )
    throughput = " and ".join(f"{gain:.2f} with answers of {length} tokens" for length, gain in gains.items())
    return f"""
{table(shown, ([row[name] for name in shown] for row in cells))}

![Facts found, KL and loss on code against memory, for each method](images/compression.png)

SmolLM2-135M-Instruct runs in {s.DTYPE} on {s.NUM_PROSE} contexts of {s.TOKENS:,} tokens, each hiding {FACTS_PER_CONTEXT} five-digit facts. Methods that select keep {KEEP:.0%};
in 16 bits they and the full cache take half these bytes. KL is from the full cache, over the next {PROSE_CONTINUATION} tokens. Code loss is on {s.NUM_CODE} modules
of the standard library. Two or three facts, or a tenth of a KL, are within the noise, and each speed is one run.

{table(("rehit/kvpress", "KL", "Prefill, s", "Tokens/s"), peer_rows)}

Beside kvpress {kvpress}, both run on only the first {s.NUM_PEER} contexts, with the better of two timings, so figures differ from those above.

On {s.NUM_ANCHOR_FILES} modules, fine-tuned anchors have a loss of {losses[0]:.3f}, against StreamingLLM's {losses[1]:.3f} at equal bytes. In an engine whose pool holds one
{s.ENGINE_PROMPT:,}-token prompt, `snapkv` keeping {TIGHT:.0%} multiplies throughput by {throughput}.
"""


def _mean_kl(outcomes: PassageResults, key: str) -> float:
    return fmean(each[key].kl for each in outcomes)


def _gap(differences: list[float], digits: int) -> str:
    return f"{fmean(differences):+.{digits}f} ± {stdev(differences) / len(differences) ** 0.5:.{digits}f}"


def _budget_targets(rows: dict[str, Row], prose: PassageResults) -> list[Target]:
    full, targets = rows["full"], []
    for method, name, goal in [
        ("xkv", "XKV", "≥ 61.6% less memory, ≥ 90% of the full cache's facts"),
        ("squeeze", "SqueezeAttention", "30–70% less memory"),
    ]:
        key, plain = key_of(method, KEEP), key_of("snapkv", KEEP)
        row, uniform = rows[key], rows[plain]
        saved = round(1 - row.bytes_per_token / full.bytes_per_token, 2)
        finds_enough = row.facts_seen.right >= 0.9 * full.facts_seen.right
        met = saved >= 0.616 and finds_enough if method == "xkv" else 0.3 <= saved <= 0.7
        figure = f"{saved:.0%} less; {row.facts_seen} facts, question seen (full cache {full.facts_seen})"
        targets.append((name, goal, figure, met))
        gap = _gap([each[key].kl - each[plain].kl for each in prose], 4)
        facts = f"{row.facts_seen.right} facts against {uniform.facts_seen.right}"
        targets.append(
            (
                f"{name}, facts",
                "no worse than a uniform budget",
                facts,
                row.facts_seen >= uniform.facts_seen,
            )
        )
        figure = f"{row.kl:.4f} against {uniform.kl:.4f} ({gap})"
        targets.append((f"{name}, KL", "no worse than a uniform budget", figure, row.kl <= uniform.kl))
    return targets


def _anchor_target(files: list[dict[str, float]]) -> Target:
    share, anchors, streaming, full = (
        fmean(each[name] for each in files) for name in ("share", "anchors", "streaming", "full")
    )
    gap = _gap([each["anchors"] - each["streaming"] for each in files], 3)
    return (
        "Anchors, fine-tuned",
        "≥ 70% less on code, lower loss than StreamingLLM at equal bytes",
        f"{1 - share:.0%} less; loss {anchors:.3f} against {streaming:.3f} ({gap}; full cache {full:.3f})",
        share <= 0.3 and anchors < streaming,
    )


def _aqua_target(rows: dict[str, Row], controls: PassageResults) -> Target:
    aqua, plain = rows["aqua"], _mean_kl(controls, "no prediction")
    bits, int2_bits = (
        _BITS * size / rows["full"].bytes_per_token
        for size in (aqua.bytes_per_token, controls[0]["int2"].bytes_per_token)
    )
    return (
        "AQUA-KV",
        "At 2–2.5 bits, under half the KL of plain quantisation",
        f"KL {aqua.kl:.4f} at 2.3 bits ({bits:.1f} with the exact tokens), against {plain:.4f} for the same "
        f"rounding without prediction, and {_mean_kl(controls, 'int2'):.4f} for KIVI's 2 bits ({int2_bits:.1f} in all)",
        aqua.kl < plain / 2,
    )


def _recall_targets(rows: dict[str, Row]) -> list[Target]:
    full, kvzip, snapkv = rows["full"], rows[key_of("kvzip", KEEP)], rows[key_of("snapkv", KEEP)]

    def shrinkage(row: Row) -> float:
        return full.bytes_per_token * 16 / _BITS / row.bytes_per_token

    combined = [row for row in rows.values() if "+" in row.method]
    best = max(combined, key=lambda row: (shrinkage(row) >= 8, row.facts_later.right, shrinkage(row)))
    return [
        (
            "KVzip",
            "Keeping 30%, question asked later: ≥ 80% of the facts",
            f"{kvzip.facts_later} (full cache {full.facts_later}, SnapKV {snapkv.facts_later})",
            kvzip.facts_later.right >= 0.8 * full.facts_later.right,
        ),
        (
            "Best combination",
            "≥ 8 × smaller than 16 bits, ≥ 90% of the full cache's facts",
            f"`{best.method}` keeping {best.keep}: {shrinkage(best):.1f} × smaller, "
            f"{best.facts_later} asked later",
            shrinkage(best) >= 8 and best.facts_later.right >= 0.9 * full.facts_later.right,
        ),
    ]


def _beside_kvpress(
    prose: PassageResults, peer: PassageResults, runs: dict[str, Any]
) -> tuple[list[list[str]], Target]:
    lines, behind = [], []
    for method in s.SHARED_WITH_KVPRESS:
        sides = [each[key_of(method, KEEP)] for each in prose[: len(peer)]], [each[method] for each in peer]
        size = [fmean(outcome.bytes_per_token for outcome in side) for side in sides]
        kl = [fmean(outcome.kl for outcome in side) for side in sides]
        facts = [Tally.of(outcome.found_later for outcome in side) for side in sides]
        prefill = [min(run[0] for run in runs[method][side]) for side in ("rehit", "kvpress")]
        rate = [max(run[1] for run in runs[method][side]) for side in ("rehit", "kvpress")]
        print(
            f"{method}, rehit and kvpress: {size} bytes a token; {facts[0]} and {facts[1]} facts, asked later"
        )
        figures = (("{:.4f}/{:.4f}", kl), ("{:.2f}/{:.2f}", prefill), ("{:.0f}/{:.0f}", rate))
        lines.append([method, *(form.format(*pair) for form, pair in figures)])
        lags = {
            "KL": kl[0] > 1.05 * kl[1],
            "facts": facts[0] < facts[1],
            "prefill": prefill[0] > 1.05 * prefill[1],
            "decoding": 1.05 * rate[0] < rate[1],
        }
        behind += [f"{method}'s {name}" for name, lagging in lags.items() if lagging]
    ours = Tally.of(
        [each[key_of("snapkv", KEEP)].found_seen[i] for i in s.SEEN_BY_PEER] for each in prose[: len(peer)]
    )
    theirs = Tally.of(each["snapkv"].found_seen for each in peer)
    behind += ["snapkv's facts, question seen"] * (ours < theirs)
    summary = f"Behind on {', '.join(behind)}" if behind else "Level or ahead in every figure"
    figure = f"{summary}. With the question seen, SnapKV finds {ours} facts against {theirs}"
    return lines, ("Beside kvpress", "Its quality or better, and no slower", figure, not behind)


def _engine_target(rates: dict[str, dict[str, float]]) -> Target:
    ratios = {length: sides["pruned"] / sides["whole"] for length, sides in rates.items()}
    figures = [
        f"{ratios[length]:.2f} × with {s.ENGINE_LOADS[int(length)]} answers of {length} tokens "
        f"({sides['pruned']:.0f} against {sides['whole']:.0f} tokens/s)"
        for length, sides in rates.items()
    ]
    met = ratios[str(max(s.ENGINE_LOADS))] >= 2
    return (
        "Engine, small pool",
        "≥ 2 × the throughput on long prompts, pruning on",
        "; ".join(figures),
        met,
    )
