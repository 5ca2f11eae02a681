"""Real gateways on real Redis, while both fail."""

import itertools
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import httpx2
import pytest

from tests.stores.helpers import NEW_KEY, OLD_KEY, SECRET
from tests.stores.servers import Cluster
from tests.support.gateway import Gateway, cache_status, is_hit, rehit, text_of, wait_for

ENVIRONMENT = {"REHIT_SECRET": SECRET, "REHIT_ENCRYPTION_KEY": OLD_KEY}


@pytest.fixture
def launch(provider, tmp_path):
    with ExitStack() as stack:

        def launched(url, *flags):
            flags = ("--upstream", provider.url, "--store", url, *flags)
            gateway = stack.enter_context(Gateway(tmp_path / "gateways", *flags, env=ENVIRONMENT))
            wait_for(lambda: health_of(gateway) == "ok")
            return gateway

        yield launched


def health_of(gateway):
    response = gateway.admin("health")
    assert response.status_code == 200
    return response.json()["status"]


def test_two_gateways_share_calls_entries_and_purges(launch, place, provider, tmp_path):
    url = place("cluster")
    first, second = launch(url), launch(url)
    provider.gate = threading.Event()
    with ThreadPoolExecutor(8) as pool:
        replies = [pool.submit(gateway.ask, "stampede") for gateway in (first, second) * 4]
        wait_for(lambda: provider.calls)
        time.sleep(0.2)  # the rest should arrive meanwhile; any that is later hits all the same
        provider.gate.set()
    assert {text_of(reply.result()) for reply in replies} == {"answer 1"}

    assert first.purge(key=cache_status(second.ask("stampede"))["key"]) == 1
    time.sleep(1)  # the promise itself: every tier within a second
    assert text_of(second.ask("stampede")) != "answer 1"

    refused = rehit(tmp_path, "stats", "--store", url, env=ENVIRONMENT | {"REHIT_ENCRYPTION_KEY": NEW_KEY})
    assert refused.returncode
    assert "wrong key" in refused.stderr
    assert is_hit(first.ask("stampede"))


def test_another_gateway_takes_over_from_one_that_dies_holding_the_lease(launch, place, provider):
    url = place("redis")
    doomed, survivor = launch(url), launch(url)
    provider.gate = threading.Event()
    with ThreadPoolExecutor(2) as pool:
        pool.submit(doomed.ask, "question")
        wait_for(lambda: provider.calls)
        waiting = pool.submit(survivor.ask, "question")
        doomed.process.kill()
        wait_for(lambda: provider.abandoned)
        provider.gate.set()
        assert text_of(waiting.result()) == "answer 2"


def test_requests_are_answered_while_redis_is_frozen_down_or_flushed(launch, own_redis):
    gateway = launch(own_redis.url)
    for fail, recover in ((own_redis.freeze, own_redis.thaw), (own_redis.kill, own_redis.start)):
        wait_for(lambda: is_hit(gateway.ask("known")))
        fail()
        assert {gateway.ask(f"{fail.__name__} {number}").status_code for number in range(20)} == {200}
        wait_for(lambda: health_of(gateway) == "degraded")
        assert "requests" in gateway.stats()
        assert gateway.admin("metrics").status_code == 200
        recover()
        wait_for(lambda: health_of(gateway) == "ok")
    wait_for(lambda: is_hit(gateway.ask("known")))
    assert gateway.stats()["entries"]  # this also writes what is queued, which would outlive the flush
    own_redis.client.flushall()
    wait_for(lambda: not is_hit(gateway.ask("known")))
    wait_for(lambda: is_hit(gateway.ask("known")))
    assert "Traceback" not in gateway.log


class Traffic:
    """Clients of three tenants. The provider's answer tells whose call made it, for what, and when."""

    def __init__(self, gateways, provider):
        self.gateways = gateways
        self.purges = []  # tag, when it was sent, when it was confirmed
        self.faults, self.hits, self.is_over = [], 0, False
        provider.answer = lambda request: "|".join(
            (provider.calls[-1].headers["authorization"], request["messages"][0]["content"], str(time.time()))
        )

    def run(self, seed):
        chance = random.Random(seed)
        while not self.is_over:
            gateway, key, number = (
                chance.choice(self.gateways),
                f"sk-{chance.randrange(3)}",
                chance.randrange(8),
            )
            question, tag, sent = f"question {number}", f"tag{number % 2}", time.time()
            try:
                reply = gateway.ask(question, {"rehit-tags": tag}, key, stream=chance.random() < 0.3)
            except httpx2.TransportError as error:
                if gateway in self.gateways:
                    self.faults.append(f"no answer: {error!r}")
                continue
            if reply.status_code != 200:
                self.faults.append(f"status {reply.status_code}: {reply.text}")
                continue
            made_for, made_from, made_at = text_of(reply).split("|")
            if (made_for, made_from) != (f"Bearer {key}", question):
                self.faults.append(f"{key} asked {question} and got {text_of(reply)}")
            if any(
                name == tag and float(made_at) < began and done + 1 < sent
                for name, began, done in self.purges
            ):
                self.faults.append(f"came back after a purge: {cache_status(reply)}")
            self.hits += is_hit(reply)
            time.sleep(0.005)

    def purge(self, tag):
        """Tries until one is confirmed, as an operator would."""

        def is_confirmed():
            began = time.time()
            with suppress(KeyError):
                self.gateways[0].purge(tag=tag)
                self.purges.append((tag, began, time.time()))
                return True

        wait_for(is_confirmed)

    def wait_for_hits(self):
        """Late enough that the last purge must have reached everyone."""
        wait_for(lambda: not self.purges or time.time() > self.purges[-1][2] + 1)
        wait_for(lambda: all(health_of(gateway) == "ok" for gateway in self.gateways))
        enough = self.hits + 60
        wait_for(lambda: self.hits > enough or self.faults)


def test_no_answer_is_wrong_foreign_or_purged_while_gateways_and_nodes_die(
    redis_program, launch, provider, tmp_path
):
    with Cluster(tmp_path / "cluster", with_replicas=True) as cluster, ThreadPoolExecutor(4) as pool:
        traffic = Traffic([launch(cluster.url) for _ in range(3)], provider)
        clients = [pool.submit(traffic.run, seed) for seed in range(4)]
        tags = itertools.cycle(["tag0", "tag1"])
        try:
            traffic.wait_for_hits()
            doomed, traffic.gateways = traffic.gateways[-1], traffic.gateways[:-1]
            doomed.process.send_signal(signal.SIGKILL)
            traffic.purge(next(tags))
            traffic.wait_for_hits()

            cluster.nodes[3].freeze()  # so that the replica which takes over lags behind the purge
            traffic.purge(next(tags))
            cluster.nodes[0].kill()
            cluster.nodes[3].thaw()
            traffic.gateways = [*traffic.gateways, launch(cluster.url)]
            traffic.wait_for_hits()

            cluster.nodes[0].start()
            cluster.nodes[1].kill()
            traffic.purge(next(tags))
            traffic.wait_for_hits()
        finally:
            traffic.is_over = True
        for client in clients:
            client.result()
    assert traffic.faults == []
