"""An encrypted store with the layers that the plain saved store lacks, and the model behind its KV pages."""

import io

import numpy as np
import torch
from PIL import Image

import rehit
from tests.engine.models import save_model
from tests.support import gateway as support

ENV = {
    "REHIT_SECRET": "the secret of the saved stores",
    "REHIT_ENCRYPTION_KEY": "c2VhbHMgdGhlIHNhdmVkIHN0b3Jlcywgbm8gbW9yZS4=",
}
LIFE = "3000w"


def ask_the_engine(folder):
    """Its answer, and how many prompt tokens it found in the store."""
    flags = ("--model", "model", "--ttl", LIFE, "--threads", 1, "--pool-size", "8MB")
    request = {"prompt": "Saved for good. " * 4, "max_tokens": 4, "temperature": 0, "ignore_eos": True}
    with support.Gateway(folder, *flags, env=ENV) as gateway:
        reply = gateway.post("/v1/completions", request, {"cache-control": "no-cache"}).raise_for_status()
    usage = reply.json()["usage"]
    return reply.json()["choices"][0]["text"], usage["prompt_tokens_details"]["cached_tokens"]


def use_the_library(folder, image_format, vectors=((1.0, 2.0),), caption="a grid"):
    """What each layer gave, and how many of them had to compute it."""
    computed = []

    def giving(value):
        return lambda _: computed.append(value) or value

    picture = io.BytesIO()
    pixels = (np.arange(64) * 37 % 101 * 2).astype("uint8").reshape(8, 8)
    Image.fromarray(pixels).resize((128, 128)).save(picture, image_format)
    frozen = torch.nn.Linear(2, 1, bias=False).requires_grad_(False).eval()
    frozen.weight.fill_(2)
    with rehit.Cache(folder / "store", ttl=LIFE) as cache:
        features = rehit.training.FrozenFeatures(frozen, cache, version="1")
        results = [
            cache.embedder(giving(vectors), model="m")(["A"]).tolist(),
            cache.retriever(giving(["a page"]), name="docs", version="1")(np.ones(4, "float32")),
            cache.memoize(version="1", match="image")(giving(caption))(picture.getvalue()),
            features(torch.ones(1, 2)).tolist(),
        ]
        return results, len(computed) + features.misses


def save(folder):
    save_model(folder / "model", hidden_size=16, intermediate_size=16, num_attention_heads=2)
    (folder / "answer.txt").write_bytes(ask_the_engine(folder)[0].encode())
    use_the_library(folder, "PNG")
