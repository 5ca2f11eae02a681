"""KServe inference on a ResNet-sized model, straight to the server and through the gateway."""

import tempfile
import time
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
import tritonclient.http as triton

from benchmarks.report import at_least, table, write_section
from benchmarks.tensors.models import resnet50, served
from benchmarks.tensors.server import LENGTH_HEADER
from tests.support.gateway import Gateway

TARGET, REPEATS, SHAPE = 4, 10, (1, 3, 224, 224)
METHOD = """
One client sends 224 × 224 float32 images to ResNet-50's layers, with random weights, in ONNX Runtime. Each image comes ten times and the
cache starts empty, so 90% of requests are repeats. `tritonclient`'s encoding is not timed; for JSON it takes longer than the model.
"""


def encoded(pixels, request_id, is_binary):
    """A request's body and headers."""
    image = triton.InferInput("image", pixels.shape, "FP32").set_data_from_numpy(pixels, is_binary)
    wanted = triton.InferRequestedOutput("scores", is_binary)
    body, length = triton.InferenceServerClient.generate_request_body([image], [wanted], str(request_id))
    return body, {LENGTH_HEADER: length} if length else {}


def run(url, requests):
    """Requests a second, and the scores."""
    replies = []
    with closing(HTTPConnection(url.removeprefix("http://"))) as connection:
        began = time.perf_counter()
        for body, headers in requests:
            connection.request("POST", "/v2/models/resnet/infer", body, headers)
            reply = connection.getresponse()
            replies.append((reply.read(), reply.getheader(LENGTH_HEADER)))
        rate = len(requests) / (time.perf_counter() - began)
    parse = triton.InferenceServerClient.parse_response_body
    return rate, [parse(body, header_length=length).as_numpy("scores") for body, length in replies]


def main():
    random, rows = np.random.default_rng(0), []
    with (
        tempfile.TemporaryDirectory() as folder,
        served(resnet50(Path(folder) / "resnet50.onnx")) as url,
        Gateway(folder, "--upstream", url) as gateway,
    ):
        run(
            gateway.url, [encoded(pixels, 0, True) for pixels in random.random((3, *SHAPE), np.float32)]
        )  # warms up
        for name, num_images in (("binary", 30), ("JSON", 5)):
            images = random.random((num_images, *SHAPE), np.float32)
            order = random.permutation(np.repeat(range(num_images), REPEATS))
            requests = [encoded(images[at], number, name == "binary") for number, at in enumerate(order)]
            (direct, expected), (cached, scores) = run(url, requests), run(gateway.url, requests)
            np.testing.assert_array_equal(scores, expected)
            at_least(f"Requests a second through rehit ÷ direct, {name}", cached / direct, TARGET)
            rows.append((name, f"{cached:.1f}", f"{direct:.1f}"))
    header = ("Requests a second", "Through rehit", "Direct")
    write_section("tensors", "Tensor cache", f"{table(header, rows)}\n{METHOD}")
