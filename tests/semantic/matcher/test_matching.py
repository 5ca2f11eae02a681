"""What may match and what may not, at a fixed similarity with the real model."""

import pytest

from rehit.admin.purging import purge
from rehit.core.entry import Layer, Selector
from rehit.semantic.feedback import take_feedback
from rehit.semantic.lookup.hits import recent_hits
from tests.support.provider import Scripted, chat_reply

STORED, PARAPHRASE = "How do I reset my password?", "How can I reset my password?"
THIRD = "I need to reset my password."
TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]
CALL = {"id": "c1", "type": "function", "function": {"name": "look", "arguments": "{}"}}


def exchange(question, answer):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


@pytest.fixture
async def worker(desk):
    return await desk.start(similarity=0.8)


async def test_a_paraphrase_gets_the_stored_entry(worker, provider):
    first, second = await worker.ask(STORED), await worker.ask(PARAPHRASE)
    assert second[:4] == (True, "semantic", first.text, first.key)
    assert 0.9 < second.similarity < 1
    assert len(provider.calls) == 1
    (hit,) = recent_hits(worker.store)
    assert (hit.question, hit.matched, hit.key) == (PARAPHRASE, STORED, first.key)


async def test_only_the_question_is_matched_loosely(worker):
    await worker.ask(STORED)
    for change in (
        {"model": "other"},
        {"temperature": 0.2},
        {"tools": TOOLS},
        {"response_format": {"type": "json_object"}},
        {"history": [{"role": "system", "content": "Be brief."}]},
        {"history": exchange("Hello", "Hi")},
        {"key": "sk-two"},
        {"headers": {"rehit-namespace": "ann"}},
        {"headers": {"rehit-sample": "2"}},
        {"headers": {"rehit-match": "exact", "cache-control": "no-store"}},
        {"headers": {"rehit-max-error": "0.005", "cache-control": "no-store"}},
    ):
        assert not (await worker.ask(PARAPHRASE, **change)).is_hit, change
    assert (await worker.ask(PARAPHRASE)).is_hit


async def test_look_alikes_and_unrelated_questions_miss(worker):
    for stored, asked in (("Lock my card", "Unlock my card"), ("12 x 3", "12 x 8")):
        await worker.ask(stored)
        assert not (await worker.ask(asked)).is_hit
    assert (await worker.ask("Who designed the Sydney Opera House?"))[:2] == (False, "dissimilar")


async def test_text_that_the_embedder_would_cut_off_never_matches(worker):
    shared = "The committee met and reviewed the figures. " * 115
    await worker.ask(shared + "List rivers")
    assert (await worker.ask(shared + "Draft an invoice"))[:2] == (False, "too-long")
    assert (await worker.ask(shared + "List rivers")).detail == "exact"


async def test_agent_turns_and_tool_calls_are_not_replayed(worker, provider):
    provider.script.append(Scripted(chat_reply(None, finish_reason="tool_calls", tool_calls=[CALL])))
    await worker.ask(STORED, tools=TOOLS)
    assert not (await worker.ask(PARAPHRASE, tools=TOOLS)).is_hit
    history = [
        {"role": "user", "content": STORED},
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "c1", "content": "done"},
    ]
    for question in (STORED, PARAPHRASE):
        assert not (await worker.ask(question, tools=TOOLS, history=history)).is_hit


async def test_a_follow_up_matches_along_a_context_chain(worker):
    told = "It is a wrought-iron tower in Paris."
    stored = await worker.ask(
        "when was it completed", history=exchange("Tell me about the Eiffel Tower.", told)
    )
    reworded = exchange("What do you know about the Eiffel Tower?", told)
    assert (await worker.ask("its completion date", history=reworded)).text == stored.text
    for question, history in (
        ("when was it completed", []),
        ("when was it completed", exchange("Tell me about the Blackpool Tower.", told)),
        (
            "when was it completed",
            exchange("Tell me about the Eiffel Tower.", "Do you mean the copy in Las Vegas?"),
        ),
        ("when was it completed", exchange("Hi", "Hello") + reworded),
        ("where was it completed", reworded),
        ("when was it started", reworded),
        ("how tall is it", reworded),
    ):
        assert not (await worker.ask(question, history=history)).is_hit, (question, history)


async def test_a_follow_up_on_a_long_reply_needs_that_very_reply(worker):
    poem = "The sea is wide, the sea is deep, and in its arms the sailors sleep. " * 5
    await worker.ask("Translate it into French", history=exchange("Write a poem", poem + "Gulls cry."))
    assert not (await worker.ask("Translate it into French", history=exchange("Write a poem", poem))).is_hit


async def test_an_answer_replaced_behind_the_matchers_back_is_not_served(worker, desk, provider):
    await worker.ask(STORED, tools=TOOLS)
    provider.script.append(Scripted(chat_reply(None, finish_reason="tool_calls", tool_calls=[CALL])))
    exact_only = await desk.start(enabled=False)
    await exact_only.ask(STORED, {"cache-control": "no-cache"}, tools=TOOLS)
    exact_only.store.flush()
    worker.store.flush()
    assert not (await worker.ask(PARAPHRASE, tools=TOOLS)).is_hit


async def test_no_store_leaves_nothing(worker):
    await worker.ask(STORED, {"cache-control": "no-store"})
    assert not list(worker.store.scan(Selector()))
    await worker.ask(STORED)
    held = len(list(worker.store.scan(Selector())))
    assert (await worker.ask(PARAPHRASE, {"cache-control": "no-store"})).is_hit
    assert len(list(worker.store.scan(Selector()))) == held


async def test_an_expired_answer_is_not_served(worker, desk):
    await worker.ask(STORED, {"rehit-ttl": "60"})
    desk.now += 61
    assert not (await worker.ask(PARAPHRASE)).is_hit


async def test_records_are_shared_and_go_with_their_entries(worker, desk):
    other = await desk.start(similarity=0.8)
    await worker.ask(STORED)
    worker.store.flush()
    other.store.flush()
    assert (await other.ask(PARAPHRASE, {"rehit-tags": "added-by-a-hit"})).is_hit
    assert purge(other.store, tag="added-by-a-hit")[Layer.ANSWER] == 1
    worker.store.flush()
    assert not list(worker.store.scan(Selector()))
    assert not (await worker.ask(PARAPHRASE)).is_hit


async def test_feedback_removes_the_answer_and_its_copies_stay_away(worker, desk):
    desk.answer_with(lambda _: "Turn it off and on again.")
    await worker.ask(STORED)
    await worker.ask(THIRD, {"cache-control": "no-cache"})
    hit = await worker.ask(PARAPHRASE)
    desk.now += 1
    entry = worker.store.get(hit.key)
    take_feedback(worker.store, entry, False, lambda: purge(worker.store, key=hit.key))
    desk.answer_with(lambda _: "Use the link on the sign-in page.")
    assert worker.store.get(hit.key) is None
    assert (await worker.ask(PARAPHRASE))[:3] == (False, "guarded", "Use the link on the sign-in page.")
    assert worker.stats()["feedback_wrong"] == 1


async def test_no_question_gets_an_answer_again_after_it_was_marked_wrong(worker, desk):
    desk.answer_with(lambda _: "Turn it off and on again.")
    key = (await worker.ask(STORED)).key
    paraphrases = [PARAPHRASE[:-1] + ending for ending in ("?", "", "??", "?!", ".", " please?", "? Thanks")]
    for question in paraphrases:
        assert (await worker.ask(question)).key == key
        desk.now += 100  # or the next would be audited as a retry
    take_feedback(worker.store, worker.store.get(key), False, lambda: purge(worker.store, key=key))
    desk.now += 1
    for question in (STORED, *paraphrases[1:]):  # the same text is stored again, under several keys
        assert not (await worker.ask(question)).is_hit
    for each in (worker, await desk.start(similarity=0.8)):
        assert not (await each.ask(paraphrases[0], {"cache-control": "no-store"})).is_hit
    assert (await worker.ask("How do I reset my password, please?")).is_hit


async def test_a_request_that_must_match_exactly_teaches_nothing(worker):
    await worker.ask(STORED, {"rehit-match": "exact"})
    assert not list(worker.store.scan(Selector(layer=Layer.SEMANTIC)))


@pytest.mark.parametrize(
    ("stored", "asked"),
    [
        ("what language is spoken in germany", "what do they speak in austria"),
        (
            "How much paracetamol can I take in a single dose?",
            "How much paracetamol can I take over a whole day?",
        ),
    ],
)
async def test_look_alikes_in_other_words_miss(desk, stored, asked):
    worker = await desk.start(similarity=0.5)
    await worker.ask(stored)
    assert (await worker.ask(asked))[:2] == (False, "guarded")


async def test_a_script_that_the_embedder_lacks_is_named_as_the_cause(desk):
    worker = await desk.start(embedder="")
    assert (await worker.ask("怎样注销信用卡并且退还余额")).detail == "unknown-script"
    assert "multilingual" in worker.stats()["advice"]


async def test_an_audit_serves_the_hit_and_checks_behind_it(desk, provider):
    worker = await desk.start(similarity=0.8, audit_rate=1, judge="local")
    first = await worker.ask(STORED)
    assert (await worker.ask(PARAPHRASE))[:3] == (True, "semantic", first.text)
    await worker.pipeline.aclose()
    stats = worker.stats()
    assert len(provider.calls) == 2
    assert (stats["audits"], stats["audits_wrong"], stats["audit_tokens"], stats["audit_money"]) == (
        1,
        1,
        15,
        None,
    )


async def test_a_rephrased_retry_prompts_an_audit_and_another_question_does_not(worker, desk):
    desk.answer_with(lambda question: "Use the link." if "password" in question else "At noon.")
    for question in (STORED, "When do you open?", PARAPHRASE, "What time do you open?", PARAPHRASE, THIRD):
        await worker.ask(question)
    await worker.pipeline.aclose()
    stats = worker.stats()
    assert (stats["prompted_audits"], stats["prompted_audits_wrong"], stats["audits"]) == (1, 0, 0)


async def test_odd_questions_never_fail_a_request(worker):
    for question in ("", "   ", "\ud800", "?", "😀" * 20, "\x00", "9" * 300, "İ ſ" * 5, "a" * 200_000):
        assert not (await worker.ask(question)).is_hit
    assert worker.matcher.problem is None
