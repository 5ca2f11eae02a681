"""A model that answers under another name than before."""

import pytest

from rehit.core.entry import Layer, Selector
from rehit.pipeline.lookup.version_history import CONFIRMING_ANSWERS


async def answer_as(rig, version, questions):
    rig.provider.version = version
    for question in questions:
        await rig.ask(str(question))


async def cached(rig, questions):
    return [(await rig.ask(str(q), {"cache-control": "only-if-cached"}))[0] == "hit" for q in questions]


@pytest.mark.parametrize(("usual", "fallback"), [("m-2025", "m-mini"), ("m", "backup"), ("big", "small")])
async def test_one_fallback_reply_hides_nothing_and_is_not_served_after_the_outage(rig, usual, fallback):
    await answer_as(rig.start(), usual, range(20))
    await answer_as(rig, fallback, ["during"])
    assert all(await cached(rig, range(20)))
    await answer_as(rig, usual, ["after"])
    for _ in range(2):
        assert await cached(rig, ["during", "after", 0]) == [False, True, True]
        rig.start()
    assert (await rig.ask("during"))[:2] == ("miss", "retired")


async def test_another_models_answer_is_not_served_even_before_the_usual_one_answers_again(rig):
    await answer_as(rig.start(), "m-2025-01-01", "A")
    await answer_as(rig, "m-mini", "B")
    assert await cached(rig.start(), "BA") == [False, True]


async def test_a_new_version_hides_the_old_one_once_it_is_consistent_and_deletes_nothing(rig):
    await answer_as(rig.start(), "m-2025", "AB")
    await rig.ask("A", model="other")
    await answer_as(rig, "m-2026", range(CONFIRMING_ANSWERS - 1))
    assert await cached(rig, ["A", 0]) == [True, True]
    await answer_as(rig, "m-2026", "C")
    assert await cached(rig.start(), "ABC") == [False, False, True]
    assert (await rig.ask("A", model="other"))[0] == "hit"
    assert len(list(rig.store.scan(Selector(layer=Layer.ANSWER)))) == 3 + CONFIRMING_ANSWERS


async def test_old_entries_come_back_when_a_long_outage_ends(rig):
    await answer_as(rig.start(), "m-2025", "AB")
    await answer_as(rig, "backup", range(30))
    await answer_as(rig, "m-2025", "C")
    assert await cached(rig, ["A", "B", "C", 0, 29]) == [True, True, True, False, False]


async def test_versions_that_alternate_do_not_hide_each_other(rig):
    rig.start()
    for number in range(6):
        await answer_as(rig, f"m-{number % 2}", [number])
    assert all(await cached(rig, range(6)))


async def test_versions_can_be_left_alone(rig):
    await answer_as(rig.start(retire_versions=False), "m-2025", "A")
    await answer_as(rig, "m-2026", range(2 * CONFIRMING_ANSWERS))
    assert await cached(rig, "A") == [True]
