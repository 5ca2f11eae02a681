"""The SDK, through the gateway, to a model server that is not ours."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import openai
import pytest

from tests.support.gateway import is_hit, wait_for

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def model_server(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url, log = f"http://127.0.0.1:{port}", tmp_path / "server.log"
    command = [
        Path(sys.executable).with_name("transformers"),
        "serve",
        MODEL,
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
    ]
    env = {
        **os.environ,
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_DISABLE_UPDATE_CHECK": "1",
        "OMP_NUM_THREADS": "1",
    }
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output, env=env) as server:

        def is_up():
            assert server.poll() is None, log.read_text()
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        try:
            wait_for(is_up, 500)
            yield url, server
        finally:
            server.kill()


def test_repeated_calls_need_no_model(model_server, start_gateway):
    url, server = model_server
    gateway = start_gateway("--upstream", f"{url}/v1")
    ask = {
        "model": MODEL,
        "messages": [{"role": "user", "content": "What is the capital of France?"}],
        "max_tokens": 12,
    }
    with openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="none", max_retries=0) as client:
        first = client.chat.completions.with_raw_response.create(**ask)
        text = first.parse().choices[0].message.content
        assert "Paris" in text and not is_hit(first)
        server.kill()
        server.wait()

        again = client.chat.completions.with_raw_response.create(**ask)
        assert is_hit(again) and again.content == first.content
        chunks = client.chat.completions.create(**ask, stream=True)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text
        with pytest.raises(openai.InternalServerError, match="cannot be reached"):
            client.chat.completions.create(**{**ask, "max_tokens": 13})
