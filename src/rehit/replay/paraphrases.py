"""Measures the semantic layer by running the real pipeline and matcher, with the file as the upstream."""

import asyncio
from collections.abc import Callable
from contextlib import aclosing

import msgspec

from rehit.core.entry import Layer
from rehit.core.errors import RehitError
from rehit.core.prices import Usage
from rehit.pipeline.exchange import Call, Reply, header_value, whole_body
from rehit.pipeline.options import PipelineOptions
from rehit.pipeline.pipeline import Pipeline
from rehit.pipeline.reply import status
from rehit.protocols.base import Answer
from rehit.protocols.text import TextApi
from rehit.replay.formats import Logged
from rehit.replay.keying import Keyed, Keyer, request_of
from rehit.replay.report import LayerReport
from rehit.replay.traffic import Traffic
from rehit.semantic.options import LOCAL_JUDGE, SemanticOptions
from rehit.stores.factory import open_store
from rehit.stores.options import StoreOptions

_BLIND_SIMILARITY = 0.9  # the threshold to use when the file has no answers to learn from
_CANNED_SHARE = 0.7  # with more distinct texts than this share of the answers, they vary in wording


class _ScriptedUpstream:
    """An upstream that answers every call with `text`."""

    service = "replay"
    text = ""

    async def send(self, call: Call) -> Reply:
        assert isinstance(call.api, TextApi) and call.query is not None
        rendered = call.api.render(call.query, call.api.compose(call.query, self.text, usage=Usage(1, 1)))
        content_type, body = rendered or ("", b"")
        return Reply(200, [(b"content-type", content_type.encode())], body)

    async def aclose(self) -> None:
        pass


def semantic_layer(
    traffic: Traffic,
    pipeline: PipelineOptions,
    semantic: SemanticOptions,
    progress: Callable[[int, int], None],
) -> LayerReport:
    """Raises RehitError if the matcher cannot run."""
    labelled = [pair for pair in traffic.questions if pair[0].label]
    answered = [pair for pair in traffic.questions if pair[0].answer]
    has_labels, has_answers = (len(known) > len(traffic.questions) / 2 for known in (labelled, answered))
    # A replay has no judge model, so it can only learn from answers that recur or that a function compares.
    num_texts = len({logged.answer for logged, _ in answered})
    has_answers &= semantic.has_judge_function or num_texts <= _CANNED_SHARE * len(answered)
    chosen = labelled if has_labels else answered if has_answers else traffic.questions
    questions = [logged for logged, _ in chosen]
    is_blind = not has_labels and not has_answers
    changes: dict[str, object] = {"enabled": True}
    if str(semantic.embedder).startswith("upstream:"):
        raise RehitError("A replay calls no upstream, so it needs a local embedder.")
    if has_labels or not semantic.has_judge_function:
        changes["judge"] = LOCAL_JUDGE
    if is_blind:
        changes |= {"similarity": semantic.similarity or _BLIND_SIMILARITY, "audit_rate": 0.0}
    semantic = msgspec.structs.replace(semantic, **changes)
    known = (logged.label if has_labels else logged.answer for logged in questions)
    texts = [text or f"answer {at}" for at, text in enumerate(known)]
    options = PipelineOptions(
        ignore=pipeline.ignore, vary_headers=pipeline.vary_headers, store_requests=False
    )
    rights = asyncio.run(_match(questions, texts, options, semantic, progress))

    answers = traffic.layers[Layer.ANSWER]
    numbers = [chosen[at][1] for at in rights]
    budget = f"a budget of {semantic.max_error:.1%} wrong hits, from a cold start"
    how = f"a similarity of {semantic.similarity}" if semantic.similarity else budget
    note = f"Of {len(questions):,} of the {answers.num_keys:,} exact misses, with {how}."
    if is_blind:
        note += " The file has no labels or recurring answers, so wrong hits are not known."
    return LayerReport(
        name="semantic",
        lookups=len(questions),
        hits=len(rights),
        hit_rate=len(rights) / len(questions),
        tokens_saved=round(sum(answers.tokens[number] for number in numbers)),
        money_saved=sum(answers.money[number] for number in numbers) or None,
        seconds_saved=sum(answers.seconds[number] for number in numbers) or None,
        wrong_hits=None if is_blind else sum(not is_right for is_right in rights.values()),
        note=note,
    )


async def _match(
    questions: list[Logged],
    texts: list[str],
    options: PipelineOptions,
    semantic: SemanticOptions,
    progress: Callable[[int, int], None],
) -> dict[int, bool]:
    """Maps the position of each question that got a semantic hit to whether the hit was right."""
    from rehit.semantic.factory import open_matcher

    with open_store("memory", StoreOptions(eviction="lru", encryption_key="")) as store:
        matcher = open_matcher(store, semantic, offline=True)
        pipeline, script, keyer = Pipeline(store, options, matcher), _ScriptedUpstream(), Keyer(options)
        rights = {}
        async with aclosing(pipeline):
            await matcher.start()
            for at, (logged, text) in enumerate(zip(questions, texts, strict=True)):
                script.text = text
                request, keyed = request_of(logged), keyer.read(logged)
                assert keyed is not None and isinstance(keyed.api, TextApi)
                request.headers.append((b"x-replay-key", ascii(keyed.tenant).encode()))
                reply = await pipeline.handle(request, script)
                if matcher.problem:
                    raise RehitError(matcher.problem)
                if served := await _paraphrase_served(keyed, keyed.api, reply):
                    call = Call(request, keyed.context.scope, keyed.api, keyed.query)
                    rights[at] = served == text or bool(await matcher.same_answer(call, script, served, text))
                progress(at + 1, len(questions))
        return rights


async def _paraphrase_served(keyed: Keyed, api: TextApi, reply: Reply) -> str | None:
    body, outcome = await whole_body(reply), header_value(reply.headers, status.NAME)
    if not outcome.startswith("rehit; hit") or "detail=semantic" not in outcome:
        return None
    answer = api.read(keyed.query, header_value(reply.headers, b"content-type"), body)
    return api.answer_text(answer) if isinstance(answer, Answer) else None
