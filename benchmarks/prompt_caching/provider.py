"""Bills prompts by Anthropic's documented caching rules. It shares no code with the planner."""

import hashlib
import json

from rehit.core.entry import Scope
from rehit.pipeline.exchange import Call, Reply, Request
from rehit.protocols.registry import api_named

MIN_TOKENS, MAX_BREAKPOINTS, LOOK_BACK = 1024, 4, 20
LIFETIMES = {"5m": 300, "1h": 3600}
PRICES = {"plain": 1.0, "read": 0.1, "5m": 1.25, "1h": 2.0}


class Refused(Exception):
    pass


class Clock:
    now = 1_000_000.0

    def __call__(self):
        return self.now


class CachingProvider:
    """An upstream. `cost` and `plain_cost` are what its calls cost, and would have without caching."""

    service = "provider"

    def __init__(self, clock):
        self.bodies, self.entries = [], {}
        self.cost = self.plain_cost = 0.0
        self._clock = clock

    async def send(self, call):
        self.bodies.append(call.request.body)
        try:
            usage = self.bill(json.loads(call.request.body), call.scope.tenant)
        except Refused as error:
            return Reply(400, [], json.dumps({"type": "error", "error": {"message": str(error)}}).encode())
        reply = {"type": "message", "role": "assistant", "content": [{"type": "text", "text": "OK"}]}
        return Reply(200, [], json.dumps(reply | {"stop_reason": "end_turn", "usage": usage}).encode())

    def bill(self, body, workspace=""):
        now, (prefixes, sizes, marks) = self._clock(), _read(body, workspace)
        if len(marks) > MAX_BREAKPOINTS or list(marks.values()) != sorted(marks.values()):
            raise Refused("too many breakpoints, or a long one after a short one")
        looked_at = {at for mark in marks for at in range(max(0, mark - LOOK_BACK + 1), mark + 1)}
        hit = max((at for at in looked_at if self.entries.get(prefixes[at], (0,))[0] > now), default=None)
        tokens = dict.fromkeys(PRICES, 0)
        if hit is not None:
            lifetime = self.entries[prefixes[hit]][1]
            self.entries[prefixes[hit]], tokens["read"] = (now + lifetime, lifetime), sizes[hit]
        for at, ttl in marks.items():
            if sizes[at] >= MIN_TOKENS and at != hit:
                tokens[ttl] += max(0, sizes[at] - sum(tokens.values()))
                self.entries[prefixes[at]] = (now + LIFETIMES[ttl], LIFETIMES[ttl])
        tokens["plain"] = sizes[-1] - sum(tokens.values())
        self.cost += sum(count * PRICES[kind] for kind, count in tokens.items())
        self.plain_cost += sizes[-1]
        return {
            "input_tokens": tokens["plain"],
            "output_tokens": 1,
            "cache_read_input_tokens": tokens["read"],
            "cache_creation_input_tokens": tokens["5m"] + tokens["1h"],
            "cache_creation": {f"ephemeral_{ttl}_input_tokens": tokens[ttl] for ttl in LIFETIMES},
        }

    async def aclose(self):
        pass


def call_for(body, clock, scope=None, api_name="messages"):
    api, text = api_named(api_name), json.dumps(body).encode()
    request = Request("POST", f"/v1/{api_name}", "", [], text)
    return Call(request, scope or Scope(), api, api.parse(text, {}), clock())


def _read(body, workspace):
    """For each block, the prefix that it ends and its tokens; and the lifetime of each breakpoint."""
    placed = [("tools", tool) for tool in body.get("tools", ())]
    placed += [(["system", body.get("speed")], block) for block in _blocks(body.get("system", []))]
    settings = [body.get("tool_choice"), body.get("thinking")]
    for number, turn in enumerate(body["messages"]):
        placed += [([number, turn["role"], settings], block) for block in _blocks(turn["content"])]
    digest, prefixes, sizes, marks = hashlib.sha256(f"{workspace} {body['model']}".encode()), [], [], {}
    for at, (place, block) in enumerate(placed):
        block = dict(block)
        if mark := block.pop("cache_control", body.get("cache_control") if at == len(placed) - 1 else None):
            if block.get("type") in ("thinking", "redacted_thinking") or block.get("text") == "":
                raise Refused("this block takes no breakpoint")
            marks[at] = mark.get("ttl", "5m")
        digest.update(json.dumps([place, block]).encode())
        prefixes.append(digest.hexdigest())
        sizes.append((sizes[-1] if sizes else 0) + len(block.get("text") or json.dumps(block)) // 4)
    return prefixes, sizes, marks


def _blocks(content):
    return [{"type": "text", "text": content}] if isinstance(content, str) else content
