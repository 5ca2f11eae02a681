"""Samples, tags, purges and the admin routes."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.gateway import cache_status, is_hit, text_of, wait_for
from tests.support.provider import Scripted


def sample(gateway, number):
    return gateway.ask("A", {"rehit-sample": str(number)}, temperature=1)


def test_headers_of_a_miss_and_of_a_hit(gateway, upstream):
    miss, hit, quick = (gateway.ask("A") for _ in range(3))
    key = cache_status(miss)["key"]
    assert miss.headers["cache-status"] == f'rehit; fwd=miss; stored; key="{key}"; detail=absent'
    for reply in (hit, quick):
        assert reply.headers["cache-status"] == f'rehit; hit; key="{key}"; detail=exact'
        assert reply.content == miss.content
        assert int(reply.headers["age"]) >= 0


def test_samples_are_separate_and_stable(gateway, upstream):
    five = [text_of(sample(gateway, number)) for number in range(1, 6)]
    assert len(set(five)) == 5
    assert [text_of(sample(gateway, number)) for number in range(1, 8)] == [*five, "answer 6", "answer 7"]
    assert text_of(gateway.ask("A", temperature=1)) == "answer 8"


def test_samples_sent_at_once_are_not_merged_and_only_the_failed_one_is_retried(gateway, upstream):
    upstream.gate = threading.Event()
    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(sample, gateway, number) for number in (1, 2, 4, 5)]
        wait_for(lambda: len(upstream.calls) == 4)
        upstream.script.append(Scripted({"error": {"message": "oops"}}, 500))
        upstream.gate.set()
        assert sample(gateway, 3).status_code == 500
    assert all(future.result().status_code == 200 for future in futures)
    assert [is_hit(sample(gateway, number)) for number in range(1, 6)] == [True, True, False, True, True]
    assert len({call.body for call in upstream.calls}) == 1
    assert not any(name.lower().startswith("rehit") for call in upstream.calls for name in call.headers)


def test_no_cache_replaces_the_answer_and_keeps_its_tags(gateway, upstream):
    upstream.answer = lambda _: '{"a":'
    gateway.ask("A", {"rehit-tags": "old"})
    upstream.answer = lambda _: '{"a": 1}'
    refreshed = gateway.ask("A", {"cache-control": "No-Cache"})
    assert cache_status(refreshed)["fwd"] == "request"
    assert text_of(gateway.ask("A")) == text_of(refreshed) == '{"a": 1}'
    assert gateway.purge(tag="old") == 1


def test_no_store_leaves_no_entry(gateway, upstream):
    assert "stored" not in cache_status(gateway.ask("A", {"cache-control": "no-store"}))
    assert gateway.stats()["entries"] == 0
    assert not is_hit(gateway.ask("A"))


def test_a_hit_adds_its_tags(gateway, upstream):
    gateway.ask("A", {"rehit-tags": "a"})
    assert is_hit(gateway.ask("A", {"rehit-tags": "b, é".encode()}))
    assert gateway.purge(tag="é") == 1
    assert not is_hit(gateway.ask("A", {"rehit-tags": "a"}))


def test_every_filter_of_a_purge_must_match(gateway, upstream):
    def fill():
        return [
            gateway.ask("A", {"rehit-tags": "t", "rehit-namespace": "x"}),
            gateway.ask("A", {"rehit-tags": "t", "rehit-namespace": "xy"}, model="other"),
            gateway.ask("A", {"openai-project": "p"}),
            gateway.ask("A", key="sk-two"),
        ]

    key = cache_status(fill()[3])["key"]
    tenant = gateway.admin(f"api/inspect?key={key}").json()["tenant"]
    for filters, gone in [
        ({"key": key}, {3}),
        ({"tenant": tenant}, {3}),
        ({"namespace": "x"}, {0}),
        ({"tag": "t"}, {0, 1}),
        ({"tag": "t", "model": "other"}, {1}),
        ({"tag": "t", "credential": "sk-two"}, set()),
        ({"credential": "sk-one"}, {0, 1, 2}),
        ({"all": True}, {0, 1, 2, 3}),
    ]:
        assert gateway.purge(**filters) == len(gone), filters
        assert {number for number, reply in enumerate(fill()) if not is_hit(reply)} == gone, filters


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({}, "filter"),
        ({"all": False}, "filter"),
        ({"tag": ""}, "tag"),
        ({"tags": "a"}, "tags"),
        ({"all": "no"}, "all"),
    ],
)
def test_a_purge_without_a_sound_filter_is_refused(gateway, upstream, body, named):
    gateway.ask("A")
    reply = gateway.admin("api/purge", body)
    assert reply.status_code == 400
    assert named in reply.json()["error"]["message"]
    assert is_hit(gateway.ask("A"))


@pytest.mark.parametrize(
    "route", ["metrics", "api/stats", "api/purge", "api/inspect", "api/entries", "api/unknown"]
)
@pytest.mark.parametrize(
    "headers", [{}, {"authorization": "Bearer wrong"}, {"authorization": "Bearer é".encode()}]
)
def test_admin_routes_need_the_token(gateway, upstream, route, headers):
    assert gateway.client.get(f"/rehit/{route}", headers=headers).status_code == 401
    assert upstream.calls == []


def test_health_is_open(gateway):
    assert gateway.client.get("/rehit/health").json()["status"] == "ok"


def test_only_its_own_tenant_or_the_admin_may_call_an_answer_wrong(gateway, upstream):
    feedback = {"key": cache_status(gateway.ask("A"))["key"], "correct": False}
    assert gateway.post("/rehit/api/feedback", feedback, key="sk-two").status_code == 401
    assert gateway.post("/rehit/api/feedback", feedback, key=None).status_code == 401
    assert gateway.post("/rehit/api/feedback", {**feedback, "correct": True}).json()["purged"] == 0
    assert gateway.post("/rehit/api/feedback", feedback).json()["purged"] == 1
    assert gateway.admin("api/feedback", feedback).status_code == 404
    assert not is_hit(gateway.ask("A"))
    assert gateway.admin("api/feedback", feedback).json()["purged"] == 1


def test_a_blank_token_file_opens_nothing(start_gateway, provider, tmp_path):
    (tmp_path / "store").mkdir()
    (tmp_path / "store" / "admin-token").write_text("\n")
    gateway = start_gateway("--upstream", provider.url, env={"REHIT_ADMIN_TOKEN": None})
    assert gateway.client.get("/rehit/api/stats", headers={"authorization": "Bearer"}).status_code == 401
    assert "admin-token is blank" in gateway.log
