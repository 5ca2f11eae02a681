"""The gateway's peers, set up to cache."""

import json
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.load import ANSWER, API_KEY, Server, free_port, nginx, running
from benchmarks.peers import peer_environment
from benchmarks.report import ROOT

LITELLM_VERSION = "1.108.22"
PORTKEY_VERSION = "1.15.2"


def install_litellm() -> Path:
    return peer_environment("litellm", f"litellm[proxy]=={LITELLM_VERSION}")


@contextmanager
def nginx_cache(upstream: str) -> Iterator[Server]:
    http = f"""
        proxy_cache_path FOLDER/cache keys_zone=answers:64m use_temp_path=off;
        upstream model {{ server {upstream.removeprefix("http://")}; keepalive 64; keepalive_requests 100000000; }}
    """
    # A cache file starts with its key, which must fit in one buffer.
    location = """
        proxy_pass http://model; proxy_http_version 1.1; proxy_set_header Connection "";
        proxy_buffer_size 128k; proxy_buffers 4 128k; proxy_busy_buffers_size 256k;
        proxy_cache answers; proxy_cache_methods POST; proxy_cache_valid 200 7d;
        proxy_cache_key "$request_uri|$http_authorization|$request_body";
    """
    with nginx(http, location) as server:
        yield server


@contextmanager
def nginx_relay(upstream: str) -> Iterator[Server]:
    """Passes each chunk of a stream on as it comes, and stores nothing."""
    with nginx("", f"proxy_pass {upstream}; proxy_http_version 1.1; proxy_buffering off;") as server:
        yield server


@contextmanager
def portkey(upstream: str) -> Iterator[tuple[Server, dict[str, str]]]:
    """Portkey's open gateway, with its defaults, and the headers that point a request at the upstream."""
    folder = ROOT / ".peers" / "portkey"
    package = folder / "node_modules" / "@portkey-ai" / "gateway"
    if not package.exists():
        install = [
            "npm",
            "install",
            "--prefix",
            folder,
            "--ignore-scripts",
            "--no-audit",
            "--no-fund",
            "--silent",
        ]
        subprocess.run([*install, f"@portkey-ai/gateway@{PORTKEY_VERSION}"], check=True)
    port = free_port()
    command = ["node", package / "build" / "start-server.js", f"--port={port}", "--headless"]
    with running(command, port, "/", {"NODE_ENV": "production"}) as server:
        yield server, {"x-portkey-provider": "openai", "x-portkey-custom-host": f"{upstream}/v1"}


@contextmanager
def litellm(upstream: str) -> Iterator[Server]:
    model = {"model": f"openai/{ANSWER['model']}", "api_base": f"{upstream}/v1", "api_key": "none"}
    configuration = {
        "model_list": [{"model_name": ANSWER["model"], "litellm_params": model}],
        "litellm_settings": {
            "cache": True,
            "cache_params": {"type": "local", "max_messages": None},
            "telemetry": False,
        },
        "general_settings": {"master_key": API_KEY},
    }
    env = {
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
        "LITELLM_LOCAL_BLOG_POSTS": "True",
        "LITELLM_LOCAL_POLICY_TEMPLATES": "True",
        "LITELLM_TELEMETRY": "False",
        "LITELLM_LOG": "ERROR",
        "LITELLM_MODE": "PRODUCTION",
        "LITELLM_RUST_FIRST": "false",  # its Rust path takes no request that is to be cached
    }
    port = free_port()
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
        json.dump(configuration, file)  # JSON is YAML
        file.flush()
        command = [
            install_litellm() / "litellm",
            "--config",
            file.name,
            "--host",
            "127.0.0.1",
            "--port",
            port,
        ]
        with running(command, port, "/health/liveliness", env) as server:
            yield server
