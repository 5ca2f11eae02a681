"""Replays files through rehit's own keys and policies."""

from array import array
from collections.abc import Callable, Sequence
from functools import partial

import msgspec

from rehit.core.entry import Layer
from rehit.core.errors import InputError, RehitError
from rehit.core.eviction.base import worth
from rehit.core.eviction.registry import policy_names
from rehit.core.units import parse_duration
from rehit.files.reading import TableOptions
from rehit.files.rows import BadRow, SkippedRows
from rehit.files.source import StrPath
from rehit.pipeline.options import PipelineOptions
from rehit.replay.advice import advise
from rehit.replay.causes.findings import Causes
from rehit.replay.causes.model import CacheModel, Limits
from rehit.replay.causes.ranking import rank
from rehit.replay.costs import CHARS_PER_TOKEN
from rehit.replay.curves import SimulationPlan, chain_curves, key_curves
from rehit.replay.formats import read_requests
from rehit.replay.paraphrases import semantic_layer
from rehit.replay.report import LayerReport, Report
from rehit.replay.rows.fields import ColumnSurvey
from rehit.replay.simulate import Keys
from rehit.replay.streams import KeyStream
from rehit.replay.traffic import BLOCK_TOKENS, MAX_TEXT_BLOCKS, Traffic
from rehit.semantic.options import SemanticOptions
from rehit.stores.options import StoreOptions
from rehit.upstreams.prompt_caching.options import PromptCacheOptions

Progress = Callable[[str, int, int], None]  # a stage, how much of it is done, and its total

_MAX_LISTED_ROWS = 5
_TTLS = ("5m", "1h", "1d", "7d", "30d")
_MAX_TRACE_BLOCKS = 1_000_000  # the most blocks of a trace to simulate when no --capacity is given
_MAX_PROMPT_BLOCKS = 60_000  # the most blocks to simulate when the file holds prompts and not a trace


class ReplayOptions(msgspec.Struct, frozen=True, kw_only=True):
    pipeline: PipelineOptions = PipelineOptions()
    store: StoreOptions = StoreOptions()
    prompt_cache: PromptCacheOptions | None = PromptCacheOptions()  # None if prompt caching is on already
    capacities: tuple[int, ...] = ()
    policies: tuple[str, ...] = ()  # empty means every policy
    model: str = ""  # the model of rows that name no model
    encoding: str | None = None
    chosen_columns: dict[str, str] = {}
    day_first: bool | None = None
    skip_bad_rows: bool = False
    max_questions: int = 2000  # the most questions to try the semantic layer on
    semantic: SemanticOptions = SemanticOptions()


def replay(paths: Sequence[StrPath], options: ReplayOptions, progress: Progress = lambda *_: None) -> Report:
    skipped = SkippedRows(options.skip_bad_rows)
    traffic, columns = _read(paths, options, progress, skipped)
    notes = skipped.listed[:_MAX_LISTED_ROWS]
    plan = SimulationPlan(options.policies or policy_names(), sorted(set(options.capacities)), progress)
    layers: dict[str, LayerReport] = {}
    for layer in sorted(traffic.layers):
        name = "exact" if layer == Layer.ANSWER else layer
        layers[name] = _keyed_layer(name, traffic.layers[layer], plan)
        if layer == Layer.ANSWER and len(traffic.questions) > 1:
            try:
                matching = partial(progress, "Matching paraphrases")
                layers["semantic"] = semantic_layer(traffic, options.pipeline, options.semantic, matching)
            except RehitError as error:
                notes.append(f"The semantic layer was not measured. {error}")
    if traffic.prefix.num_requests:
        layers["prefix"] = _prefix_layer(traffic, plan)
    if not layers:
        raise InputError(f"none of the {traffic.num_requests:,} requests goes to a route that rehit caches")
    stored = [layer for layer in layers.values() if layer.name not in ("semantic", "prefix")]
    main = max(stored or [layers["prefix"]], key=lambda layer: (layer.name == "exact", layer.lookups))
    if traffic.num_uncached_routes:
        notes.append(f"{traffic.num_uncached_routes:,} requests go to routes that rehit does not cache.")
    if traffic.time_problem:
        notes.append(f"No ttl was tried, since a time cannot be read. {traffic.time_problem}")
    if traffic.tokens_are_estimated:
        notes.append(f"Where the file gives no usage, a token is taken as {CHARS_PER_TOKEN} characters.")
    has_entries = any(stream.num_keys for stream in traffic.layers.values())
    if has_entries and all(layer.money_saved is None for layer in stored):
        notes.append(
            "No price is known. For savings in money, name the --model, or give --config a [prices] table."
        )
    span = max((max(s.times) - min(s.times) for s in traffic.layers.values() if s.times), default=0.0)
    causes = None if traffic.is_trace else _causes(traffic, options)
    return Report(
        requests=traffic.num_requests,
        skipped_rows=skipped.count,
        layer=main.name,
        ceiling=main.hit_rate,
        runs=main.curves.runs if main.curves else [],
        belady=main.curves.belady if main.curves else [],
        layers=list(layers.values()),
        causes=causes,
        recommended=advise(layers, main, span, traffic.num_messages_api > 0, causes),
        columns=columns,
        notes=notes,
    )


def _causes(traffic: Traffic, options: ReplayOptions) -> Causes:
    trace, notes = traffic.trace, []
    model = CacheModel(trace, Limits(options.pipeline.ttl, options.store.max_bytes, options.store.eviction))
    if trace.num_requests < traffic.num_requests:
        notes.append(f"The causes are those of the first {trace.num_requests:,} requests.")
    return rank(model, trace.num_requests, notes)


def _read(
    paths: Sequence[StrPath], options: ReplayOptions, progress: Progress, skipped: SkippedRows
) -> tuple[Traffic, list[str]]:
    """Also returns, for each file, how its columns were used."""
    traffic, columns = Traffic(options.pipeline, options.max_questions, options.prompt_cache), []
    table = TableOptions(options.encoding, options.chosen_columns, skipped)
    for path in paths:
        reading, survey = partial(progress, f"Reading {path}"), ColumnSurvey()
        for request in read_requests(
            path, options.model, table, day_first=options.day_first, progress=reading, survey=survey
        ):
            try:
                traffic.add(request)
            except BadRow as error:
                skipped(error)
        if summary := survey.summary():
            columns.append(f"{path}: {summary}")
    if not traffic.num_requests:
        cause = next((f" {line}" for line in (*skipped.listed, *columns)), "")
        raise InputError(f"{', '.join(map(str, paths))} holds no requests.{cause}")
    return traffic, columns


def _keyed_layer(name: str, stream: KeyStream, plan: SimulationPlan) -> LayerReport:
    def saved(amounts: Sequence[float]) -> float:
        return sum(map(amounts.__getitem__, stream.uses)) - sum(amounts)

    hits = len(stream.uses) - stream.num_keys
    layer = LayerReport(
        name=name,
        lookups=stream.num_requests,
        hits=hits,
        hit_rate=hits / stream.num_requests,
        tokens_saved=round(saved(stream.tokens)),
        money_saved=round(max(saved(stream.money), 0), 9) if any(stream.money) else None,
        seconds_saved=round(saved(stream.seconds), 3) if any(stream.seconds) else None,
        bypassed=dict(stream.bypassed),
    )
    if stream.uses:
        layer.bytes_per_entry = round(sum(stream.sizes) / stream.num_keys)
        costs = array("d", map(worth, stream.money, stream.seconds))
        layer.curves = key_curves(name, Keys(stream.uses, costs), stream.num_requests, plan)
        if len(stream.times) == len(stream.uses):
            layer.hit_rate_by_ttl = {ttl: _hits_within(stream, ttl) / stream.num_requests for ttl in _TTLS}
    return layer


def _hits_within(stream: KeyStream, ttl: str) -> int:
    seconds, hits = parse_duration(ttl), 0
    stored_at = array("d", [float("inf")]) * stream.num_keys
    for key, time in zip(stream.uses, stream.times, strict=True):
        if abs(time - stored_at[key]) < seconds:  # a file may list the newest first
            hits += 1
        else:
            stored_at[key] = time
    return hits


def _prefix_layer(traffic: Traffic, plan: SimulationPlan) -> LayerReport:
    stream = traffic.prefix
    num_blocks = len(stream.chains.blocks)
    layer = LayerReport(
        name="prefix",
        lookups=num_blocks,
        hits=stream.num_reused,
        hit_rate=stream.num_reused / max(num_blocks, 1),
        tokens_saved=round(stream.tokens_reused),
        money_saved=stream.money_saved or None,
        note=f"{stream.tokens_reused / max(stream.tokens, 1):.1%} of the prompt tokens",
    )
    if traffic.is_trace:
        layer.note += "."
        max_blocks = num_blocks if plan.capacities else _MAX_TRACE_BLOCKS
    else:
        first = f"the first {stream.num_requests:,}" if num_blocks >= MAX_TEXT_BLOCKS else "the"
        layer.note += f" of {first} exact misses, in blocks of about {BLOCK_TOKENS} tokens."
        max_blocks = _MAX_PROMPT_BLOCKS
    if stream.num_reused or (num_blocks and traffic.is_trace):
        layer.curves = chain_curves(stream.chains, max_blocks, plan)
    return layer
