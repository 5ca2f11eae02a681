"""The real router over simulated replicas, on the Mooncake conversation trace, in simulated time."""

import gzip
import heapq
import json
from collections import OrderedDict
from typing import NamedTuple

from rehit.core.entry import Scope
from rehit.pipeline.exchange import Call, Reply, Request
from rehit.protocols.registry import api_named
from rehit.stores.factory import open_store
from rehit.upstreams.routing.router import Router

NUM_REPLICAS, BLOCKS_EACH = 8, 5000
CHARS_PER_BLOCK = 2048  # a block is 512 tokens
PREFILL_MS_PER_BLOCK, DECODE_MS_PER_TOKEN = 50, 30


class Outcome(NamedTuple):
    hits: int  # the first block, which every request shares, aside
    busiest: float  # the most requests on one replica, over the mean
    busiest_by_blocks: float
    stayed: float  # of the requests that share more than the first block with an earlier one


class OpenBody:
    """A reply that keeps its replica busy until it is closed."""

    async def __aiter__(self):
        yield b"{}"

    async def aclose(self):
        pass


class SimulatedReplica:
    service = "simulated"

    def __init__(self, served):
        self.blocks = OrderedDict()
        self.num_requests = self.num_blocks = 0
        self._served = served

    async def send(self, call):
        if call.query is None:
            return Reply(200, [], b"")
        self._served.append(self)
        return Reply(200, [], OpenBody())

    def prefill(self, ids):
        """How many leading blocks were held. The least recently used go, a prompt's last ones first."""
        held = next((count for count, block in enumerate(ids) if block not in self.blocks), len(ids))
        for block in reversed(ids):
            self.blocks[block] = None
            self.blocks.move_to_end(block)
        while len(self.blocks) > BLOCKS_EACH:
            self.blocks.popitem(last=False)
        self.num_requests += 1
        self.num_blocks += len(ids)
        return held

    async def aclose(self):
        pass


def read_trace(path):
    with gzip.open(path, "rt") as lines:
        return [json.loads(line) for line in lines]


async def simulate(rows, policy):
    served, running, last_home = [], [], {}
    replicas = [SimulatedReplica(served) for _ in range(NUM_REPLICAS)]
    hits = num_follow_ups = num_stayed = 0
    with open_store("memory") as store:
        router = Router({str(number): replica for number, replica in enumerate(replicas)}, store, policy)
        for number, row in enumerate(rows):
            while running and running[0][0] <= row["timestamp"]:
                await heapq.heappop(running)[2].aclose()
            ids = row["hash_ids"]
            reply = await router.send(_call(ids))
            replica = served.pop()
            held = replica.prefill(ids)
            hits += max(0, held - 1)
            busy_ms = (len(ids) - held) * PREFILL_MS_PER_BLOCK + row["output_length"] * DECODE_MS_PER_TOKEN
            heapq.heappush(running, (row["timestamp"] + busy_ms, number, reply.body))
            if home := next((last_home[block] for block in reversed(ids[1:]) if block in last_home), None):
                num_follow_ups += 1
                num_stayed += home is replica
            last_home |= dict.fromkeys(ids, replica)
        await router.aclose()
    requests, blocks = [r.num_requests for r in replicas], [r.num_blocks for r in replicas]
    return Outcome(hits, peak_over_mean(requests), peak_over_mean(blocks), num_stayed / num_follow_ups)


def peak_over_mean(counts):
    return max(counts) * len(counts) / sum(counts)


def _call(ids):
    """The trace has no text and no turns, so each block stands as its id, padded, in one prompt."""
    api = api_named("completions")
    prompt = "".join(str(block).ljust(CHARS_PER_BLOCK) for block in ids)
    body = b'{"model":"m","prompt":"%b"}' % prompt.encode()
    return Call(Request("POST", "/v1/completions", "", [], body), Scope(), api, api.parse(body, {}))
