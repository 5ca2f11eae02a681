"""Two customers fill every layer. One is erased."""

import io
import os

import httpx2
import numpy as np
import torch
from PIL import Image

import rehit
from rehit.core.entry import Layer, Selector
from rehit.stores.factory import open_store
from tests.engine.models import save_model
from tests.support.gateway import is_hit, wait_for
from tests.support.provider import Provider, Scripted

LAYERS = {name for attribute, name in vars(Layer).items() if attribute.isupper() and isinstance(name, str)}
TENSOR = {"name": "x", "shape": [1], "datatype": "BYTES"}


def through_gateways(name, gateway, engine, providers):
    """Whether each request hit."""
    text, headers, key = f"What does {name} owe? " * 4, {"rehit-namespace": name}, f"sk-{name}"

    def scripted(reply, send):
        for provider in providers:
            provider.script.append(Scripted(reply))
        try:
            return send()
        finally:
            for provider in providers:
                provider.script.clear()

    upload = httpx2.Request(
        "POST", gateway.url, data={"model": "m"}, files={"file": ("a.wav", text.encode())}
    )
    form = {**headers, "content-type": upload.headers["content-type"]}
    tensors = [{**TENSOR, "data": [text]}]
    replies = [
        gateway.ask(text, headers, key),
        gateway.post("/v1/embeddings", {"model": "m", "input": text}, headers, key),
        scripted({"text": text}, lambda: gateway.post("/v1/audio/transcriptions", upload.read(), form, key)),
        scripted(
            {"model_name": "m", "outputs": tensors},
            lambda: gateway.post("/v2/models/m/infer", {"inputs": tensors}, headers, key),
        ),
        engine.post("/v1/completions", {"prompt": text, "max_tokens": 2, "ignore_eos": True}, headers, key),
    ]
    return [is_hit(reply.raise_for_status()) for reply in replies]


def through_the_library(name, folder):
    """How many of its three computations ran."""
    computed = []

    def compute(*_):
        computed.append(os.environ.get("GREETING"))
        return [f"For {name}"]

    picture = io.BytesIO()
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (8, 8), "uint8")).resize((128, 128)).save(
        picture, "PNG"
    )
    with rehit.Cache(folder, namespace=name) as cache:
        cache.memoize(version="1", match="image")(compute)(picture.getvalue())
        cache.retriever(compute, name="docs")(np.ones(4, "float32"))
        torch.manual_seed(0)
        frozen = torch.nn.Linear(2, 2).requires_grad_(False).eval()
        before = cache.stats()["layers"].get(Layer.FEATURE, {}).get("entries", 0)
        rehit.training.FrozenFeatures(frozen, cache)(torch.ones(1, 2))
        return len(computed) + cache.stats()["layers"][Layer.FEATURE]["entries"] - before


def test_nothing_is_left_of_one_and_all_of_the_other(start_gateway, provider, tmp_path):
    with Provider() as replica:
        providers = (provider, replica)
        gateway = start_gateway("--upstream", provider.url, replica.url, "--workers", 2, "--semantic")
        model = save_model(tmp_path / "model")
        engine = start_gateway("--model", model, "--threads", 1, "--pool-size", "8MB")
        for name in ("leaver", "stayer"):
            assert not any(through_gateways(name, gateway, engine, providers))
            assert through_the_library(name, gateway.store) == 3

        with open_store(gateway.store) as store:

            def held(name):
                return {entry.key: entry.layer for entry in store.scan(Selector(namespace=name))}

            wait_for(lambda: set(held("leaver").values()) == set(held("stayer").values()) == LAYERS)
            kept = held("stayer")
            gateway.purge(credential="sk-leaver")
            # The library's own layers know no credential.
            assert set(held("leaver").values()) == {
                Layer.FUNCTION,
                Layer.READS,
                Layer.SKETCH,
                Layer.RETRIEVAL,
                Layer.FEATURE,
            }
            gateway.purge(namespace="leaver")
            assert held("leaver") == {}
            assert kept.items() <= held("stayer").items()

        files = b"".join(path.read_bytes() for path in gateway.store.iterdir())
        assert b"does stayer owe" in files and b"For stayer" in files
        assert b"does leaver owe" not in files and b"For leaver" not in files
        assert all(through_gateways("stayer", gateway, engine, providers))
        assert through_the_library("stayer", gateway.store) == 0
        assert through_the_library("leaver", gateway.store) == 3
        assert not any(through_gateways("leaver", gateway, engine, providers))
        assert {"answer", "kv"} <= gateway.admin("api/purge", {"model": str(model)}).json()["layers"].keys()
