"""Groups of tenants, and credentials that are revoked."""

import hashlib

import pytest

from rehit.admin.purging import purge
from rehit.core.errors import ConfigError
from rehit.pipeline.options import Group
from rehit.pipeline.request.groups import Groups
from tests.support.provider import Scripted


def digest(key):
    return "sha256:" + hashlib.sha256(key.encode()).hexdigest()


async def outcomes(rig, text, keys):
    return [(await rig.ask(text, key=key))[0] for key in keys]


async def test_members_share_and_others_do_not(rig, monkeypatch):
    monkeypatch.setenv("TEAM_KEY", "b")
    rig.start(groups=(Group("team", (digest("a"), "env:TEAM_KEY")),))
    assert await outcomes(rig, "A", "abc") == ["miss", "hit", "miss"]
    assert purge(rig.store, credential="b") == {"answer": 1}
    assert await outcomes(rig, "A", "ac") == ["miss", "hit"]


def test_contributors_of_a_group_that_is_not_private_get_a_warning(caplog):
    Groups([Group("public", ("*",), contributors=(digest("a"),))])
    assert "all its members write" in caplog.text


async def test_a_pool_behind_private_caches_takes_only_what_contributors_add(rig):
    rig.start(groups=(Group("public", ("*",), private=True, contributors=(digest("a"),)),))
    assert await outcomes(rig, "A", "abc") == ["miss", "hit", "hit"]
    assert await outcomes(rig, "B", "bbca") == ["miss", "hit", "miss", "miss"]
    embeddings = [
        (await rig.post("/v1/embeddings", {"model": "m", "input": "A"}, key=key))[0] for key in "ab"
    ]
    assert embeddings == ["miss", "hit"]
    purge(rig.store, credential="b")
    assert await outcomes(rig, "A", "c") == ["hit"]
    purge(rig.store, credential="a")
    assert await outcomes(rig, "A", "c") == ["miss"]


def test_a_credential_in_the_clear_is_refused_and_not_repeated():
    with pytest.raises(ConfigError, match="members of group team") as refusal:
        Groups([Group("team", ("sk-canary",))])
    assert "canary" not in str(refusal.value)


async def test_a_revoked_credential_stops_getting_hits_within_the_interval(rig):
    await rig.start(recheck_credentials=600).ask()
    rig.now += 601
    assert await outcomes(rig, "A", ["sk-one"] * 2) == ["hit", "hit"]
    assert [call.body for call in rig.provider.calls[1:]] == [b"{}"]
    rig.provider.revoked.add("sk-one")
    rig.now += 601
    assert await rig.ask() == ("miss", "credential", None)
    assert rig.reply.status == 401
    rig.provider.revoked.clear()
    assert await outcomes(rig, "A", ["sk-one"] * 2) == ["miss", "hit"]


async def test_a_401_on_any_request_stops_hits_at_once(rig):
    await rig.start().ask("A")
    await rig.ask("A")
    rig.provider.revoked.add("sk-one")
    await rig.ask("B")
    assert await rig.ask("A") == ("miss", "credential", None)


def failure(status, message="Bad request"):
    return Scripted({"error": {"message": message}}, status)


MODELS = Scripted({"data": []})


@pytest.mark.parametrize(
    ("member", "probes", "outcome"),
    [
        ("*", [failure(401)], "miss"),
        ("*", [failure(400, "API key not valid. Please pass a valid API key.")], "miss"),
        ("*", [failure(400), failure(400)], "miss"),
        ("*", [failure(400), MODELS, MODELS], "miss"),  # the list is open to anyone
        ("*", [failure(503)], "miss"),
        ("*", [failure(400), MODELS, failure(401)], "hit"),
        (digest("b"), [failure(400), MODELS], "hit"),
        (digest("b"), [failure(400), failure(400)], "miss"),
    ],
)
async def test_a_pool_serves_only_credentials_that_the_upstream_has_accepted(rig, member, probes, outcome):
    await rig.start(recheck_credentials=600, groups=(Group("all", (member, digest("a"))),)).ask(key="a")
    rig.provider.script += [*probes, *[failure(400)] * 2]
    assert await outcomes(rig, "A", "bb") == [outcome] * 2
    assert rig.reply.status == (200 if outcome == "hit" else 400)


async def test_one_real_answer_opens_the_pool_until_the_key_is_refused(rig):
    rig.start(recheck_credentials=600, groups=(Group("all", ("*",)),))
    assert await outcomes(rig, "A", "a") + await outcomes(rig, "B", "b") + await outcomes(rig, "A", "b") == [
        "miss",
        "miss",
        "hit",
    ]
    rig.now += 601
    assert await outcomes(rig, "A", "b") == ["hit"]
    rig.now += 601
    rig.provider.script += [failure(400, "Incorrect API key provided")] * 2
    assert await outcomes(rig, "A", "b") == ["miss"]
    rig.provider.close()
    assert await outcomes(rig, "A", "c") == ["miss"]


async def test_own_entries_are_served_while_the_upstream_cannot_say(rig):
    await rig.start(recheck_credentials=600).ask()
    rig.provider.close()
    rig.now += 601
    assert await rig.ask() == ("hit", "exact", "answer 1")
