"""Tensors and transcriptions, from their real clients through `rehit serve`."""

import json
import urllib.request

import numpy as np
import openai
import pytest
import tritonclient.http as triton

from benchmarks.tensors.models import served, small_classifier
from tests.support.gateway import Gateway
from tests.support.provider import Provider, Scripted, event, streamed

SIDE = 16


@pytest.fixture(scope="module")
def model_url(tmp_path_factory):
    with served(small_classifier(tmp_path_factory.mktemp("model") / "small.onnx", SIDE)) as url:
        yield url


@pytest.fixture(scope="module")
def provider():
    with Provider() as provider:
        yield provider


@pytest.fixture(scope="module")
def gateway(tmp_path_factory, model_url, provider):
    config = f'[[services]]\nupstream = "{model_url}"\npaths = ["/v2/*"]\n'
    with Gateway(tmp_path_factory.mktemp("gateway"), "--upstream", provider.url, config=config) as gateway:
        yield gateway


def num_inferences(model_url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{model_url}/calls") as reply:
        return json.load(reply)


def infer(url, seed, binary_in=True, binary_out=(True, True), side=SIDE, **options):
    pixels = np.random.default_rng(seed).random((2, 3, side, side), np.float32)
    image = triton.InferInput("image", pixels.shape, "FP32").set_data_from_numpy(pixels, binary_in)
    outputs = [
        triton.InferRequestedOutput(*pair) for pair in zip(("scores", "features"), binary_out, strict=True)
    ]
    with triton.InferenceServerClient(url.removeprefix("http://")) as client:
        result = client.infer("small", [image], outputs=outputs, **options)
    return result.get_response().get("id", ""), [
        result.as_numpy(name).tolist() for name in ("scores", "features")
    ]


@pytest.mark.parametrize("binary_in", [True, False])
@pytest.mark.parametrize("binary_out", [(True, True), (False, False), (False, True)])
def test_tensors_hit_and_carry_each_callers_id(gateway, model_url, binary_in, binary_out):
    expected = [infer(model_url, seed)[1] for seed in (1, 2)]
    before = num_inferences(model_url)
    for seed, request_id in ((1, "a"), (2, "b"), (1, "a longer id"), (1, "a"), (2, ""), (2, "")):
        reply = infer(gateway.url, seed, binary_in, binary_out, request_id=request_id)
        assert reply == (request_id, expected[seed - 1])
    assert num_inferences(model_url) == before + 2


@pytest.mark.parametrize("options", [{"sequence_id": 3}, {"request_compression_algorithm": "gzip"}])
def test_sequences_and_compressed_requests_reach_the_model(gateway, model_url, options):
    before = num_inferences(model_url)
    assert infer(gateway.url, 3, **options) == infer(gateway.url, 3, **options)
    assert num_inferences(model_url) == before + 2


def test_the_servers_errors_and_other_routes_pass_through(gateway):
    with pytest.raises(triton.InferenceServerException, match="invalid dimensions"):
        infer(gateway.url, 4, side=SIDE + 1)
    with triton.InferenceServerClient(gateway.url.removeprefix("http://")) as client:
        assert client.is_server_ready()
    refused = gateway.post("/v2/models/small/infer", b"{")
    assert (refused.status_code, "not valid JSON" in refused.json()["error"]) == (400, True)


def test_transcriptions(gateway, provider):
    create = openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="k").audio.transcriptions.create
    red, blue = bytes(range(256)) * 999, bytes(range(255)) * 999
    done = event({"type": "transcript.text.done", "text": "Streamed"})
    provider.script += [Scripted({"text": "Red"}), Scripted({"text": "Blue"})]
    provider.script += [Scripted(b"As text\n", content_type="text/plain"), streamed([done])]
    for name in ("first.wav", "second.wav"):
        assert [create(model="w", file=(name, sound)).text for sound in (red, blue)] == ["Red", "Blue"]
        assert create(model="w", file=(name, red), response_format="text") == "As text\n"
        assert [part.text for part in create(model="w", file=(name, red), stream=True)] == ["Streamed"]
    assert len(provider.calls) == 4
    assert red in provider.calls[0].body
