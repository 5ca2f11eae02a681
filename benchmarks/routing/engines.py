"""Multi-turn chats about shared documents, on real engine replicas whose pools cannot hold every document."""

import asyncio
import os
import random
import subprocess
import time
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import aiohttp

from benchmarks.load import free_port
from benchmarks.peers import peer_environment
from rehit.engine.options import DEFAULT_MODEL
from tests.support.gateway import Gateway

NUM_REPLICAS, POOL_SIZE = 2, "70MB"  # about 3,000 tokens
NUM_DOCUMENTS, CHATS_EACH, NUM_TURNS, CONCURRENCY = 6, 2, 4, 4
DOCUMENT_WORDS, ANSWER_TOKENS = 600, 8
PEER = "sglang-router==0.3.2"

WORDS = "river stone market winter garden letter engine window harbor valley signal paper bridge forest"


class Outcome(NamedTuple):
    requests_per_second: float
    cached_share: float  # of prompt tokens, by the replicas' own count


def prose(seed, num_words):
    return " ".join(random.Random(seed).choices(WORDS.split(), k=num_words))


async def converse(url, order, texts):
    """Each client takes the chat that has waited longest. `order` and `texts` are seeds."""
    chats = [
        [{"role": "system", "content": prose(f"{texts} document {number % NUM_DOCUMENTS}", DOCUMENT_WORDS)}]
        for number in range(NUM_DOCUMENTS * CHATS_EACH)
    ]
    random.Random(order).shuffle(chats)
    waiting, usages = list(enumerate(chats)), []

    async def client(session):
        while waiting:
            number, messages = waiting.pop(0)
            messages.append({"role": "user", "content": prose(f"{texts} {number} {len(messages)}", 12) + "?"})
            body = {"model": "default", "messages": messages, "max_tokens": ANSWER_TOKENS, "ignore_eos": True}
            async with session.post(f"{url}/v1/chat/completions", json=body | {"temperature": 0}) as response:
                assert response.status == 200, await response.text()
                reply = await response.json()
            usages.append(reply["usage"])
            messages.append({"role": "assistant", "content": reply["choices"][0]["message"]["content"]})
            if len(messages) <= 2 * NUM_TURNS:
                waiting.append((number, messages))

    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=1800)) as session:
        began = time.perf_counter()
        await asyncio.gather(*(client(session) for _ in range(CONCURRENCY)))
        seconds = time.perf_counter() - began
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    return Outcome(len(usages) / seconds, cached / sum(usage["prompt_tokens"] for usage in usages))


@contextmanager
def replicas(folder):
    """Their URLs. A store too small for one page keeps evicted pages from coming back."""
    flags = ("--model", DEFAULT_MODEL, "--threads", 1, "--pool-size", POOL_SIZE, "--store", "memory")
    with ExitStack() as stack:
        servers = [
            stack.enter_context(Gateway(folder / f"replica-{number}", *flags, "--max-size", "500KB"))
            for number in range(NUM_REPLICAS)
        ]
        for server in servers:
            server.ask("Warm up", model="default", max_tokens=2).raise_for_status()
        yield [server.url for server in servers]


@contextmanager
def rehit_router(folder, urls, policy):
    upstreams = [part for url in urls for part in ("--upstream", url)]
    with Gateway(folder / policy, *upstreams, "--routing", policy) as gateway:
        yield gateway.url


def install_peer():
    return peer_environment("sglang-router", PEER) / "python"


@contextmanager
def sglang_router(folder, urls):
    port = free_port()
    command = [install_peer(), "-m", "sglang_router.launch_router", "--policy", "cache_aware"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--worker-urls", *urls]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port())]
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}  # it would look for a tokenizer, which it does not need
    with (
        (folder / "sglang.log").open("w") as log,
        subprocess.Popen(command, stdout=log, stderr=log, env=offline) as peer,
    ):
        try:
            asyncio.run(_until_ready(f"http://127.0.0.1:{port}", len(urls), peer))
            yield f"http://127.0.0.1:{port}"
        finally:
            peer.kill()


async def _until_ready(url, num_workers, peer):
    async with asyncio.timeout(120), aiohttp.ClientSession() as session:
        while peer.poll() is None:
            try:
                async with session.get(f"{url}/workers") as response:
                    workers = (await response.json())["workers"]
                if sum(worker["is_healthy"] for worker in workers) == num_workers:
                    return
            except aiohttp.ClientError:
                pass
            await asyncio.sleep(0.1)
    raise RuntimeError("sglang-router stopped before it was ready")
