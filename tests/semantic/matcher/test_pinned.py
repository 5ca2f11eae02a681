"""Paraphrases of pinned rows, and what feedback on them teaches."""

import pytest

from rehit.admin.history import read_history
from rehit.admin.purging import purge
from rehit.core.entry import Layer, Selector
from rehit.semantic.faq.importing import PinScope, pin_rows
from rehit.semantic.faq.rows import ANY
from rehit.semantic.feedback import take_feedback

ROW, ANSWER = "How do I reset my password?", "Use the link on the sign-in page."
MISMATCHED, LIKE_IT = "I need to reset my password.", "I need to reset my password, please."
LIKE_THE_ROW = "How can I reset my password?"
UNSTORED = {"cache-control": "no-store"}


def pin(worker, rows):
    worker.desk.now += 1
    pin_rows(worker.store, rows, PinScope([ANY], [ANY], ANY))


async def is_pinned(worker, question, **options):
    return (await worker.ask(question, UNSTORED, **options)).detail == "pinned"


@pytest.fixture
async def worker(desk):
    """One that has had feedback on the row, which was then imported again."""
    worker = await desk.start(judge="local")
    pin(worker, {ROW: ANSWER})
    assert await is_pinned(worker, LIKE_IT)
    hit = await worker.ask(MISMATCHED, {"rehit-namespace": "ann"})
    assert hit[:3] == (True, "pinned", ANSWER)
    desk.now += 1
    take_feedback(worker.store, worker.store.get(hit.key), False, lambda: purge(worker.store, key=hit.key))
    assert not await is_pinned(worker, ROW)
    pin(worker, {ROW: ANSWER})
    return worker


async def test_a_mismatched_question_does_not_get_the_answer_again(worker, desk):
    assert not (await worker.ask(MISMATCHED, {"rehit-namespace": "ann"})).is_hit
    desk.now += 365 * 86_400
    for each in (worker, await desk.start(judge="local")):
        assert not await is_pinned(each, MISMATCHED, temperature=0.5)
        assert not await is_pinned(each, LIKE_IT)
        assert await is_pinned(each, LIKE_THE_ROW)
        assert await is_pinned(each, MISMATCHED, key="sk-two")


async def test_nor_from_another_row(worker):
    pin(worker, {"I have to reset my password.": ANSWER})
    assert await is_pinned(worker, MISMATCHED, key="sk-two")
    assert not await is_pinned(worker, MISMATCHED)


@pytest.mark.parametrize("rows", [{ROW: "Call us."}, {MISMATCHED: ANSWER}])
async def test_another_answer_or_a_row_of_its_own_lifts_a_mismatch(worker, rows):
    pin(worker, rows)
    assert await is_pinned(worker, LIKE_IT)


async def test_the_askers_erasure_takes_the_mismatch(worker):
    purge(worker.store, namespace="ann")
    assert not list(worker.store.scan(Selector(layer=Layer.SEMANTIC)))
    assert await is_pinned(worker, MISMATCHED)


async def test_a_row_for_every_model_counts_under_the_model_that_was_asked(desk):
    worker = await desk.start(judge="local")
    pin(worker, {ROW: ANSWER})
    assert await is_pinned(worker, ROW) and await is_pinned(worker, LIKE_THE_ROW)
    assert [(row["model"], row["hits"]) for row in read_history(worker.store, by="model")["rows"]] == [
        ("m", 2)
    ]
