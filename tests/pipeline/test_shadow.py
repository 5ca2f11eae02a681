import pytest

from rehit.admin.stats import read_stats
from tests.support.gateway import chat_request


async def test_everything_is_forwarded_and_would_be_hits_are_compared(rig):
    rig.start(shadow=True)
    results = []
    for answer in ("yes", "yes", "no", "yes"):
        rig.provider.answer = lambda _, answer=answer: answer
        results.append(await rig.ask())
    for _ in range(2):
        await rig.post("/v1/embeddings", {"model": "m", "input": "A"})
    await rig.settle()
    assert results == [
        ("bypass", "shadow-miss", "yes"),
        *(("bypass", "shadow-hit", text) for text in ("yes", "no", "yes")),
    ]
    assert len(rig.provider.calls) == 6
    stats = read_stats(rig.store)
    assert (stats["hits"], stats["tokens_saved"]) == (0, 0)
    assert stats["shadow"] == {
        "would_hit": 4,
        "would_miss": 2,
        "tokens_would_save": 48,
        "money_would_save": None,
        "answers": {"exact": {"different": 1, "identical": 3}},
    }
    assert await rig.start().ask() == ("hit", "exact", "yes")


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", chat_request("A", model="gpt-4o")),
        ("/v1/embeddings", {"model": "text-embedding-3-large", "input": "A"}),
    ],
)
async def test_what_would_be_saved_has_its_list_price(rig, path, body):
    rig.start(shadow=True)
    for _ in range(2):
        await rig.post(path, body)
    await rig.settle()
    assert read_stats(rig.store)["shadow"]["money_would_save"] > 0
