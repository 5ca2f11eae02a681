"""End users, headers, cookies and content behind URLs."""

import json

import pytest
from msgspec.structs import replace

from rehit.admin.purging import purge
from rehit.core.entry import Selector
from rehit.core.errors import ConfigError
from rehit.protocols.ignore import IgnoreRule
from tests.support.provider import Scripted, chat_reply, event, streamed

HARMLESS = (
    "user-agent x-stainless-retry-count traceparent tracestate baggage sentry-trace x-request-id "
    "idempotency-key x-b3-traceid x-datadog-trace-id x-amzn-trace-id x-cloud-trace-context "
    "x-portkey-trace-id x-trace-key x-correlation-id x-forwarded-for x-real-ip cf-ray via origin referer "
    "sec-fetch-mode sec-ch-ua accept-language x-envoy-attempt-count amz-sdk-invocation-id amz-sdk-request "
    "x-goog-api-client x-ms-client-request-id "
).split()
COUNTING = (
    "x-policy-id x-amzn-bedrock-guardrailidentifier x-amzn-bedrock-trace x-forwarded-user "
    "x-forwarded-email x-litellm-tags helicone-user-id x-openwebui-user-id cf-access-jwt-assertion "
    "x-session-id x-never-heard-of "
).split()


@pytest.mark.parametrize(
    "fields",
    [lambda u: {"user": u}, lambda u: {"safety_identifier": u}, lambda u: {"metadata": {"user_id": u}}],
)
async def test_each_end_user_has_entries_of_their_own_which_can_be_erased(rig, fields):
    rig.start()
    replies = [await rig.ask(**fields(user)) for user in ("u1", "u2", "u1")]
    assert replies == [
        ("miss", "absent", "answer 1"),
        ("miss", "end-user", "answer 2"),
        ("hit", "exact", "answer 1"),
    ]
    assert rig.store.counts()["forgone_hits|reason=end-user"] == 1
    purge(rig.store, user="u1")
    assert [(await rig.ask(**fields(user)))[0] for user in ("u1", "u2")] == ["miss", "hit"]


async def test_embeddings_count_the_end_user_too(rig):
    rig.start()
    asked = [
        await rig.post("/v1/embeddings", {"model": "m", "input": "A", "user": u}) for u in ("u1", "u2", "u1")
    ]
    assert [reply[0] for reply in asked] == ["miss", "miss", "hit"]


def echoing(fields, stream):
    item = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Hi"}]}
    reply = {"status": "completed", "output": [item], "usage": {"input_tokens": 1}, **fields}
    events = [
        event({"type": kind, "response": reply}, kind) for kind in ("response.created", "response.completed")
    ]
    return streamed(events) if stream else Scripted(reply)


@pytest.mark.parametrize("is_from_old_release", [False, True])
@pytest.mark.parametrize("stored_as_stream", [False, True])
async def test_no_reply_carries_another_callers_fields(rig, stored_as_stream, is_from_old_release):
    first = {"user": "u1", "metadata": {"email": "u1@example.com"}, "prompt_cache_key": "u1-key"}
    rig.start(share_users=True).provider.script.append(echoing(first, stored_as_stream))
    request = {"model": "m", "input": "A"}
    await rig.post("/v1/responses", request | first | {"stream": stored_as_stream})
    if is_from_old_release:
        (entry,) = rig.store.scan(Selector())
        rig.store.put(
            replace(entry, meta={n: v for n, v in entry.meta.items() if n not in ("checked", "echo")})
        )
    for stream in (False, True, False, True):
        for own in ({}, {"user": "u2", "metadata": {"email": "u2@example.com"}}):
            outcome, _, body = await rig.post("/v1/responses", request | own | {"stream": stream})
            assert (outcome, b"u1" in body, b"u2@example.com" in body) == ("hit", False, bool(own))
    assert json.loads((await rig.post("/v1/responses", request | first))[2]).items() >= first.items()


async def test_headers_count_unless_they_are_known_to_be_harmless(rig):
    await rig.start().ask()
    for name in HARMLESS:
        assert (await rig.ask(headers={name: f"new {name}"}))[0] == "hit", name
    for name in COUNTING:
        assert [(await rig.ask(headers={name: value}))[0] for value in "aba"] == ["miss", "miss", "hit"], name
    assert (await rig.ask(headers={"x-never-heard-of": "c"}))[1] == "header"
    assert rig.store.counts()["forgone_hits|reason=header|header=x-never-heard-of"] >= 2


async def test_a_header_can_be_ignored_but_not_the_api_key(rig):
    await rig.start(ignore=(IgnoreRule(header="X-Job-*"),)).ask()
    assert (await rig.ask(headers={"x-job-id": "7", "x-job-key": "8"}))[0] == "hit"
    with pytest.raises(ConfigError, match="another's answers"):
        IgnoreRule(header="*")


async def test_metadata_counts_where_a_proxy_acts_on_it(rig):
    await rig.start().ask()
    assert (await rig.ask(metadata={"job": "7", "trace_metadata": {"a": 1}}))[0] == "hit"
    for metadata in (
        {"tags": ["a"]},
        {"tags": ["b"]},
        {"tags": "c"},
        {"guardrails": ["pii"]},
        {"mask_pii": True},
    ):
        assert [(await rig.ask(metadata=metadata))[0] for _ in range(2)] == ["miss", "hit"]


def setting(cookie):
    return Scripted(chat_reply("with a cookie"), headers={"set-cookie": f"{cookie}; Path=/"})


async def test_a_cookie_that_the_upstream_set_names_no_tenant(rig):
    rig.start().provider.script.append(setting("route=a1"))
    await rig.ask("A")
    rig.provider.script.append(setting("route=a2"))
    await rig.ask("B", {"cookie": "route=a1"})
    rig.start()
    assert [(await rig.ask("B", headers))[0] for headers in ({}, {"cookie": "route=a2"})] == ["hit", "hit"]
    assert (await rig.ask("B", {"cookie": "route=a2"}, key="sk-two"))[0] == "miss"
    assert (await rig.ask("B", {"cookie": "route=mine"}))[0] == "miss"


async def test_a_cookie_from_a_login_and_its_successor_still_name_a_tenant(rig):
    await rig.start().ask("A")
    rig.provider.script += [setting("session=ann"), setting("session=ann-2")]
    await rig.post("/login", {"name": "ann"})
    assert (await rig.ask("A", {"cookie": "session=ann"}))[0] == "miss"
    assert (await rig.ask("A", {"cookie": "session=ann-2"}))[0] == "miss"


URL = "https://example.com/a.png"


@pytest.mark.parametrize(
    ("path", "part", "is_remote"),
    [
        ("/v1/chat/completions", {"type": "image_url", "image_url": {"url": URL}}, True),
        ("/v1/chat/completions", {"type": "video_url", "video_url": {"url": "s3://a/b.mp4"}}, True),
        ("/v1/chat/completions", {"type": "file", "file": {"file_data": URL}}, True),
        (
            "/v1/chat/completions",
            {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA"}},
            False,
        ),
        ("/v1/chat/completions", {"type": "file", "file": {"file_id": "file-1"}}, False),
        ("/v1/chat/completions", {"type": "text", "text": URL}, False),
        ("/v1/responses", {"type": "input_image", "image_url": URL}, True),
        ("/v1/responses", {"type": "input_file", "file_url": URL}, True),
        ("/v1/responses", {"type": "input_image", "file_id": "file-1"}, False),
        ("/v1/messages", {"type": "document", "source": {"type": "url", "url": URL}}, True),
        (
            "/v1/messages",
            {"type": "tool_result", "content": [{"type": "image", "source": {"url": URL}}]},
            True,
        ),
        ("/v1/messages", {"type": "tool_use", "name": "get", "input": {"image_url": URL}}, False),
        ("/v1/messages", {"type": "search_result", "source": URL, "content": []}, False),
    ],
)
async def test_content_behind_a_url_is_cached_only_with_a_ttl(rig, path, part, is_remote):
    request = {
        "model": "m",
        "input" if "responses" in path else "messages": [{"role": "user", "content": [part]}],
    }
    await rig.start().post(path, request)
    assert (await rig.post(path, request))[:2] == (
        ("bypass", "remote-content") if is_remote else ("hit", "exact")
    )
    await rig.post(path, request, {"rehit-ttl": "60"})
    assert (await rig.post(path, request, {"rehit-ttl": "60"}))[0] == "hit"
