import gzip
import json
import os
import threading

import pytest

from rehit.core.errors import ConfigError
from rehit.pipeline.exchange import Reply, Request
from rehit.pipeline.options import Exclusion, PipelineOptions
from rehit.replay import recorder as recording
from rehit.replay.formats import read_requests
from rehit.replay.recorder import Recorder
from tests.support.gateway import chat_request
from tests.support.provider import Provider, Scripted, chat_reply


def record_one(recorder, text="Hi", headers=()):
    request = Request("POST", "/v1/chat/completions", "", [], json.dumps(chat_request(text)).encode())
    reply = Reply(
        200, [(b"content-type", b"application/json"), *headers], json.dumps(chat_reply("Hello")).encode()
    )
    assert recorder.watch(request, reply, 0.0) is reply


def test_a_replay_of_the_log_finds_the_gateways_own_hits(run, start_gateway, provider, tmp_path):
    config = "[[exclude]]\npattern = 'classified'"
    gateway = start_gateway("--upstream", provider.url, "--record", "log.jsonl", config=config)
    for _ in range(2):
        gateway.ask("plain")
        gateway.ask("plain", key="sk-two")
        gateway.ask("plain", {"Rehit-Namespace": "v2"})
        gateway.ask("streamed", stream=True)
        gateway.ask("private", {"Cache-Control": "no-store"})
        gateway.ask("classified")
        gateway.ask("with a key", api_key="sk-body", extra_headers={"x-a": "sk-nested"})
        gateway.post(
            "/v1/chat/completions?key=sk-query&v=1", chat_request("plain"), {"Cookie": "s=sk-cookie"}
        )
        gateway.post("/v1/embeddings", {"model": "e", "input": ["a", "b"]})
        gateway.post("/v1/files", b"upload")
    provider.answer = lambda _: "a classified answer"
    gateway.ask("leads to a secret")
    provider.script.append(Scripted({"error": {}}, 500))
    gateway.ask("fails")
    answers = gateway.stats()["layers"]["answer"]
    gateway.stop()

    log = (tmp_path / "log.jsonl").read_text()
    assert not any(secret in log for secret in ("sk-", "private", "classified", "secret", "upload"))
    assert (tmp_path / "log.jsonl").stat().st_mode & 0o077 == 0
    records = [json.loads(line) for line in log.splitlines()]
    assert [record["answer"] for record in records[:4]] == [f"answer {number}" for number in range(1, 5)]
    assert records[0]["seconds"] > 0 and "seconds" not in records[9]

    layers = {
        layer["name"]: layer for layer in run("replay", "log.jsonl", "--json", "--no-semantic").json["layers"]
    }
    assert layers["exact"]["hits"] == answers["hits"] == 6
    assert layers["exact"]["bypassed"] == {"no-store": 2, "rule": 3, "failed": 1}
    assert layers["embedding"]["hits"] == 2


def test_a_borrowed_answer_is_not_logged_as_the_questions_own(tmp_path):
    recorder = Recorder(tmp_path / "log", bytes(32), PipelineOptions())
    for detail in (b"exact", b"semantic"):
        record_one(recorder, headers=[(b"cache-status", b'rehit; hit; key="k"; detail=' + detail)])
    recorder.close()
    assert [logged.answer for logged in read_requests(tmp_path / "log")] == ["Hello", None]


def test_workers_share_one_compressed_log(tmp_path):
    recorders = [Recorder(tmp_path / "log.gz", bytes(32), PipelineOptions()) for _ in range(2)]
    for recorder in recorders * 50:
        record_one(recorder, "half a pair: \ud800")
    for recorder in recorders:
        recorder.close()
    assert gzip.decompress((tmp_path / "log.gz").read_bytes()).count(b"\n") == 100
    bodies = [json.loads(logged.body) for logged in read_requests(tmp_path / "log.gz")]
    assert bodies == [chat_request("half a pair: \ud800")] * 100


def test_a_stalled_disk_loses_lines_and_holds_up_no_request(tmp_path, monkeypatch, caplog):
    freed = threading.Event()
    monkeypatch.setattr(recording, "MAX_WAITING_BYTES", 20_000)
    monkeypatch.setattr(Recorder, "_append", lambda self, data: freed.wait())
    recorder = Recorder(tmp_path / "log", bytes(32), PipelineOptions())
    for _ in range(200):
        record_one(recorder)
    assert recorder.num_dropped > 150
    freed.set()
    recorder.close()
    assert "leaves some out" in caplog.text


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_disk_is_a_warning(caplog):
    recorder = Recorder("/dev/full", bytes(32), PipelineOptions())
    record_one(recorder)
    recorder.close()
    assert "No space left" in caplog.text


def test_a_path_that_cannot_be_opened_stops_the_start(tmp_path):
    with pytest.raises(ConfigError, match="cannot record to"):
        Recorder(tmp_path / "absent" / "log", bytes(32), PipelineOptions())


def recorded(tmp_path, body, path="/v1/chat/completions", headers=(), **options):
    recorder = Recorder(tmp_path / "log", bytes(32), PipelineOptions(**options))
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    recorder.watch(Request("POST", path, "", list(headers), data), Reply(500, [], b""), 0.0)
    recorder.close()
    return json.loads((tmp_path / "log").read_text())


def test_a_rule_covers_the_model_that_a_path_names(tmp_path):
    body, path = {"messages": chat_request("Hi")["messages"]}, "/openai/deployments/hr/chat/completions"
    record = recorded(tmp_path, body, path, exclude=(Exclusion(model="hr"),))
    assert record["bypass"] == "rule" and "body" not in record


@pytest.mark.parametrize(
    "fields",
    [
        {"aws_secret_access_key": "sk-1"},
        {"vertex_credentials": {"pem": "sk-1"}},
        {"api_keys": ["sk-1"]},
        {"fallbacks": ["m2", {"api_key": "sk-1"}]},
        {"source": {"parameters": {"authentication": {"key": "sk-1"}}}},
    ],
)
def test_a_credential_is_masked_in_any_shape_of_field(tmp_path, fields):
    body = recorded(tmp_path, chat_request("Hi", **fields))["body"]
    assert body.keys() >= fields.keys() and "sk-1" not in json.dumps(body)


def test_what_only_looks_like_a_credential_stays(tmp_path):
    function = {"name": "f", "parameters": {"properties": {"password": {"type": "string"}}}}
    tools = [{"type": "function", "function": function}]
    body = chat_request("Hi", tools=tools, prompt_cache_key="a", eos_token="</s>")
    assert recorded(tmp_path, body)["body"] == body


def test_a_form_with_a_credential_is_left_out(tmp_path):
    parts = {'"model"': "w", '"api_key"': "sk-1", '"file"; filename="a.wav"': "sound"}
    form = "".join(
        f"--b\r\nContent-Disposition: form-data; name={name}\r\n\r\n{value}\r\n"
        for name, value in parts.items()
    )
    headers = [(b"content-type", b"multipart/form-data; boundary=b")]
    record = recorded(tmp_path, f"{form}--b--\r\n".encode(), "/v1/audio/transcriptions", headers)
    assert record["bypass"] == "credential" and "body_base64" not in record


def test_tags_and_ttl_are_kept_for_warming(tmp_path):
    record = recorded(tmp_path, chat_request("Hi"), headers=[(b"rehit-tags", b"a"), (b"rehit-ttl", b"60")])
    assert record["headers"] == {"rehit-tags": "a", "rehit-ttl": "60"}


def test_a_log_keeps_the_services_under_prefixes_apart(run, start_gateway, provider):
    with Provider() as other:
        config = f"[[services]]\nupstream = '{other.url}'\nprefix = '/other'"
        gateway = start_gateway("--upstream", provider.url, "--record", "log.jsonl", config=config)
        for path, text in (("/other", "for both"), ("", "for both"), ("/other", "for the other")):
            gateway.post(f"{path}/v1/chat/completions", chat_request(text))
        gateway.stop()
        layers = run("replay", "log.jsonl", "--no-semantic", "--json").json["layers"]
        assert [layer["hits"] for layer in layers if layer["name"] == "exact"] == [0]

        gateway = start_gateway("--upstream", provider.url, "--store", "memory", config=config)
        provider.reset()
        other.reset()
        assert run("warm", "log.jsonl", "--gateway", gateway.url).status == 0
        assert [call.json for call in provider.calls] == [chat_request("for both")]
        assert len(other.calls) == 2


def test_a_cookie_that_the_upstream_set_makes_no_new_tenant_in_the_log(start_gateway, provider, tmp_path):
    gateway = start_gateway("--upstream", provider.url, "--record", "log.jsonl")
    provider.script.append(Scripted(chat_reply("Hello"), headers={"set-cookie": "route=a; Path=/"}))
    for headers in ({}, {"cookie": "route=a"}, {"cookie": "route=mine"}):
        gateway.ask("A", headers)
    gateway.stop()
    lines = (tmp_path / "log.jsonl").read_text().splitlines()
    first, second, third = (json.loads(line)["tenant"] for line in lines)
    assert first == second != third
