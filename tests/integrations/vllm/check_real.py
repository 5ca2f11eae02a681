"""Checks the connector against a real vLLM, outside `make test`. It starts `vllm serve` twice.

In an environment with vLLM and rehit, from the repository's root:

    python -m tests.integrations.vllm.check_real [MODEL]
"""

import base64
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from contextlib import contextmanager

from rehit.admin.purging import purge
from rehit.core.cache_salt import vllm_fields
from rehit.core.entry import Scope, Selector
from rehit.stores.factory import open_store

MODEL = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
DOCUMENT = " ".join(f"Locker {number} holds {number * 7 % 50} coins." for number in range(40))


@contextmanager
def serving(folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    connector = {
        "kv_connector": "RehitConnector",
        "kv_connector_module_path": "rehit.integrations.vllm",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"store": folder, "max_size": "2GB"},
    }
    command = [
        sys.executable,
        "-m",
        "vllm.entrypoints.openai.api_server",
        "--model",
        MODEL,
        "--enforce-eager",
    ]
    command += ["--host", "127.0.0.1", "--port", str(port), "--max-model-len", "1024", "--block-size", "32"]
    command += ["--enable-prompt-tokens-details", "--kv-transfer-config", json.dumps(connector)]
    server = subprocess.Popen(command, env=os.environ | {"VLLM_NO_USAGE_STATS": "1"})
    try:
        while not _is_up(f"http://127.0.0.1:{port}/health"):
            assert server.poll() is None, "vLLM did not start"
            time.sleep(1)
        yield f"http://127.0.0.1:{port}"
    finally:
        server.terminate()
        server.wait()


def _is_up(url):
    try:
        return urllib.request.urlopen(url).status == 200
    except urllib.error.URLError:
        return False


def ask(url, store, scope, what):
    """The answer, and how many of the prompt's tokens vLLM did not compute."""
    body = {"model": MODEL, "prompt": f"{DOCUMENT} Locker 3 holds", "max_tokens": 8, "temperature": 0}
    data = json.dumps(body | vllm_fields(store.secret, scope, body)).encode()
    request = urllib.request.Request(f"{url}/v1/completions", data, {"content-type": "application/json"})
    reply = json.load(urllib.request.urlopen(request))
    time.sleep(3)  # for the save
    text, usage = reply["choices"][0]["text"], reply["usage"]
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
    print(f"CHECK {what}: {cached} of {usage['prompt_tokens']} tokens cached, {text!r}", flush=True)
    return text, cached


def main():
    os.environ["REHIT_ENCRYPTION_KEY"] = base64.urlsafe_b64encode(os.urandom(32)).decode()
    alice, bob = Scope("alice", tags=("lockers",)), Scope("bob")
    with tempfile.TemporaryDirectory() as folder, open_store(folder) as store:
        with serving(folder) as url:
            answer, cached = ask(url, store, alice, "cold")
            assert (cached, ask(url, store, bob, "another tenant")) == (0, (answer, 0))
        with serving(folder) as url:
            text, cached = ask(url, store, alice, "after a restart")
            assert text == answer and cached > 300
            store.delete([entry.key for entry in store.scan(Selector(tenant="bob")) if entry.value][3:4])
            assert ask(url, store, bob, "with a page lost")[0] == answer
            assert purge(store, tag="lockers")["kv"]
            time.sleep(1)
            assert ask(url, store, alice, "after a purge") == (answer, 0)
            assert ask(url, store, bob, "mended, from the store") == (answer, cached)
            unstored = Scope("carol", may_store=False)
            assert [ask(url, store, unstored, "no-store") for _ in range(2)] == [(answer, 0)] * 2
    print("CHECK passed")


if __name__ == "__main__":
    main()
