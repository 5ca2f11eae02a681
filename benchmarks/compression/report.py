"""The study's figures, each target beside its own."""

from statistics import fmean, stdev
from typing import Any

from benchmarks.compression import study as s
from benchmarks.compression.study import KEEP, TIGHT, Study, key_of
from benchmarks.report import ROOT, table, verdict, write_section
from rehit.core.units import format_size
from rehit.kv.evaluation.plot import save_plot
from rehit.kv.evaluation.quality import PassageResult
from rehit.kv.evaluation.speed import NEW_TOKENS, Speed
from rehit.kv.evaluation.summary import HEADER, Row, Tally, summarise
from rehit.kv.evaluation.tasks import CODE_CONTINUATION, FACTS_PER_CONTEXT, PROSE_CONTINUATION
from rehit.kv.planning import VALUE_BYTES

_BITS = 8 * VALUE_BYTES[s.DTYPE]

PassageResults = list[dict[str, PassageResult]]
Target = tuple[str, str, str, str]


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
    targets = [
        *_budget_targets(rows, prose),
        _anchor_target(study.anchors()),
        _aqua_target(rows, controls),
        *_recall_targets(rows),
        peer_target,
        _engine_target(study.engine()),
    ]
    stop_words = rows[key_of("stopwords", KEEP)]
    write_section(
        "compression",
        "KV compression",
        f"""
{table(("", "Target", "Measured", ""), targets)}

{table(HEADER, (row.cells() for row in rows.values()))}

![Facts found, KL and loss on code against memory, for each method](images/compression.png)

Dropping tokens at random, the sinks and the last 32 aside, gives a KL of {_mean_kl(controls, "random"):.4f} at
a keep of {KEEP}, and {_mean_kl(controls, "random, as stopwords"):.4f} at the size that `stopwords` reaches
({stop_words.bytes_per_token / rows["full"].bytes_per_token:.0%}).
`aqua` also holds {format_size(rows["aqua"].shared_bytes)} of predictors, once for all sequences.

Beside kvpress {versions["kvpress"]} (on transformers {versions["transformers"]}) at a keep of {KEEP}. Each cell is rehit / kvpress.

{table(("Method", "Bytes a token", "KL", "Facts, asked later", "Prefill, s", "Tokens/s"), peer_rows)}

**Method.** SmolLM2-135M-Instruct in {s.DTYPE}, on contexts of {s.TOKENS:,} tokens. In 16 bits, the full cache and
the methods that only select take half of these bytes, and the quantisers a little less. The samples are small: a
difference of two or three facts, or of a tenth of a KL, is within the noise.

- Prose: {s.NUM_PROSE} contexts from Python's language reference, each with {FACTS_PER_CONTEXT} five-digit facts at
  even depths. A fact is found if greedy decoding gives every digit. "Seen" compresses the question with the
  context (for `kvzip`, one question a context); "later" asks it of the compressed context. KL, from the full
  cache in nats, and perplexity are over the next {PROSE_CONTINUATION} tokens.
- Code: {s.NUM_CODE} modules of the standard library ({s.NUM_ANCHOR_FILES} for the fine-tuned anchors), with the loss over the
  next {CODE_CONTINUATION} tokens. A line counts if all of it follows from its first token. ± is a standard error over contexts.
- The predictors were fitted on {s.CALIBRATION_TOKENS:,} tokens, and the anchors trained for {s.TRAINING_STEPS} steps of
  {s.TRAINING_TOKENS} tokens, all from other text than is measured. The anchors learn to match the uncompressed
  model, so they gain nothing from fitting the library's style.
- Speed: one prefill with its compression, then {NEW_TOKENS} tokens; one run in the large table, and the better of
  two alternating runs beside kvpress. On a machine with other work, single runs differ by up to twice.
- kvpress runs with its defaults, on the first {s.NUM_PEER} prose contexts. Its counterparts are `StreamingLLMPress`,
  `ObservedAttentionPress`, `SnapKVPress`, `MergingPress` over SnapKV, and `KVzipPress`, which masks and frees nothing.
  The verdict allows it 5% of KL and of time, as noise.
- Engine: prompts of {s.ENGINE_PROMPT:,} tokens sent at once to a pool of {s.ENGINE_POOL}, which holds one of them whole, with
  `snapkv` keeping {TIGHT}. The rate counts generated tokens over the whole time, prefill included.
""",
    )


def _mean_kl(outcomes: PassageResults, key: str) -> float:
    return fmean(each[key].kl for each in outcomes)


def _gap(differences: list[float], digits: int) -> str:
    return f"{fmean(differences):+.{digits}f} ± {stdev(differences) / len(differences) ** 0.5:.{digits}f}"


def _budget_targets(rows: dict[str, Row], prose: PassageResults) -> list[Target]:
    """No worse means as many facts and no higher KL."""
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
        targets.append((name, goal, figure, verdict(met)))
        gap = _gap([each[key].kl - each[plain].kl for each in prose], 4)
        facts = f"{row.facts_seen.right} facts against {uniform.facts_seen.right}"
        targets.append(
            (
                "",
                "No worse than a uniform budget: facts",
                facts,
                verdict(row.facts_seen >= uniform.facts_seen),
            )
        )
        figure = f"{row.kl:.4f} against {uniform.kl:.4f} ({gap})"
        targets.append(("", "The same: KL", figure, verdict(row.kl <= uniform.kl)))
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
        verdict(share <= 0.3 and anchors < streaming),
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
        verdict(aqua.kl < plain / 2),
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
            verdict(kvzip.facts_later.right >= 0.8 * full.facts_later.right),
        ),
        (
            "Best combination",
            "≥ 8 × smaller than 16 bits, ≥ 90% of the full cache's facts",
            f"`{best.method}` keeping {best.keep}: {shrinkage(best):.1f} × smaller, "
            f"{best.facts_later} asked later",
            verdict(shrinkage(best) >= 8 and best.facts_later.right >= 0.9 * full.facts_later.right),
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
        figures = zip(
            (size, kl, [tally.right for tally in facts], prefill, rate),
            (",.0f", ".4f", "d", ".2f", ".0f"),
            strict=True,
        )
        cells = [f"{ours:{style}} / {theirs:{style}}" for (ours, theirs), style in figures]
        cells[2] += f" of {facts[0].tried}"
        lines.append([method, *cells])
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
    summary = f"Behind on {', '.join(behind)}" if behind else "Level or ahead in every cell below"
    figure = f"{summary}. With the question seen, SnapKV finds {ours} facts against {theirs}"
    return lines, ("Beside kvpress", "Its quality or better, and no slower", figure, verdict(not behind))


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
        verdict(met),
    )
