"""KServe inference on a ResNet-sized model, straight to the server and through the gateway."""

import tempfile
import time
from pathlib import Path

import numpy as np
import tritonclient.http as triton

from benchmarks.report import table, verdict, write_section
from benchmarks.tensors.models import resnet50, served
from tests.support.gateway import Gateway

TARGET, REPEATS = 4, 10
METHOD = """
`tritonclient` sends 224 × 224 float32 images one at a time, each request with an id of its own, to
ResNet-50's layers with random weights in ONNX Runtime on all cores. Every image comes ten times, in random
order, and the cache starts empty, so 90% of requests are repeats: {counts}. The gateway uses its SQLite
store. Every reply through the gateway is checked against the server's own. With JSON tensors the client's own
encoding takes much of the time.
"""


def run(url, images, order, is_binary):
    """Requests a second, and the scores."""
    scores = []
    with triton.InferenceServerClient(url.removeprefix("http://")) as client:
        began = time.perf_counter()
        for number, at in enumerate(order):
            image = triton.InferInput("image", images[at].shape, "FP32").set_data_from_numpy(
                images[at], is_binary
            )
            wanted = triton.InferRequestedOutput("scores", is_binary)
            scores.append(
                client.infer("resnet", [image], outputs=[wanted], request_id=str(number)).as_numpy("scores")
            )
        return len(order) / (time.perf_counter() - began), scores


def main():
    random, rows, counts = np.random.default_rng(0), [], []
    with (
        tempfile.TemporaryDirectory() as folder,
        served(resnet50(Path(folder) / "resnet50.onnx")) as url,
        Gateway(folder, "--upstream", url) as gateway,
    ):
        run(gateway.url, random.random((3, 1, 3, 224, 224), np.float32), range(3), True)  # warms both up
        for name, num_images in (("binary", 30), ("JSON", 4)):
            images = random.random((num_images, 1, 3, 224, 224), np.float32)
            order = random.permutation(np.repeat(range(num_images), REPEATS))
            (direct, expected), (cached, scores) = (
                run(u, images, order, name == "binary") for u in (url, gateway.url)
            )
            np.testing.assert_array_equal(scores, expected)
            target = f"≥ {TARGET} ×: {verdict(cached / direct >= TARGET)}" if name == "binary" else ""
            rows.append((name, f"{direct:.1f}", f"{cached:.1f}", f"{cached / direct:.1f} ×", target))
            counts.append(f"{len(order)} {name} requests")
    header = ("Tensors as", "Requests/s, direct", "Through rehit", "Ratio", "Target")
    write_section(
        "tensors", "Tensor cache", f"{table(header, rows)}\n{METHOD.format(counts=' and '.join(counts))}"
    )
