"""Sorts each request of a file into the layers that would see it."""

from collections import defaultdict

from blake3 import blake3

from rehit.core.entry import FOREVER, OVERHEAD_BYTES, Entry, Layer
from rehit.core.prices import Usage
from rehit.core.reasons import Reason
from rehit.pipeline.decide import Candidate, Forward, Serve, decide
from rehit.pipeline.options import PipelineOptions
from rehit.protocols.per_input import PerInputApi
from rehit.protocols.registry import find_api
from rehit.protocols.text import TextApi
from rehit.replay.causes.trace import Trace
from rehit.replay.costs import CHARS_PER_TOKEN, Prices, shrink_media
from rehit.replay.formats import Blocks, Logged
from rehit.replay.keying import Keyed, Keyer
from rehit.replay.streams import KeyStream, PrefixStream
from rehit.upstreams.prompt_caching.options import PromptCacheOptions

BLOCK_TOKENS = 64  # of prompts that are given as text
MAX_TEXT_BLOCKS = 500_000  # the prefix layer is measured on this many

_TRACE_BLOCK_TOKENS = 512
_MAX_SEMANTIC_BYTES = 16_000_000
_TYPICAL_VECTOR_BYTES = 6144


class Traffic:
    """Collects, for each layer, the sequence of keys that a file's requests would look up."""

    def __init__(
        self, options: PipelineOptions, max_questions: int, prompt_cache: PromptCacheOptions | None = None
    ) -> None:
        self.trace = Trace(options, prompt_cache)
        self.layers: defaultdict[str, KeyStream] = defaultdict(KeyStream)
        self.prefix = PrefixStream()
        self.questions: list[tuple[Logged, int]] = []  # the first exact misses, with their keys' numbers
        self.num_requests = self.num_uncached_routes = self.num_messages_api = 0
        self.is_trace = self.tokens_are_estimated = False
        self.time_problem = ""
        self._keyer = Keyer(options)
        self._prices = Prices(options.prices)
        self._max_questions, self._question_bytes = max_questions, 0

    def add(self, request: Logged | Blocks) -> None:
        """Raises BadRow, and then has counted nothing."""
        if self.num_requests and isinstance(request, Blocks) != self.is_trace and request.row:
            raise request.row.error("a trace of blocks and a log of requests cannot be replayed together")
        keyed = None
        if isinstance(request, Blocks):
            self._add_blocks(request)
        elif request.bypass:
            api = find_api("POST", request.path)
            self.layers[api.layer if api else Layer.ANSWER].bypassed[request.bypass] += 1
        elif (keyed := self._keyer.read(request)) is None:
            self.num_uncached_routes += 1
        elif keyed.request.bypass or keyed.request.is_sampled:
            self.layers[keyed.api.layer].bypassed[keyed.bypass] += 1
        elif isinstance(keyed.api, PerInputApi):
            self._add_inputs(request, keyed, keyed.api)
        else:
            self._add_request(request, keyed)
        self.num_requests += 1
        if isinstance(request, Logged):
            self.trace.add(request, keyed)
            self.time_problem = self.time_problem or request.time_problem

    def _add_blocks(self, request: Blocks) -> None:
        self.is_trace = True
        count, block_tokens = len(request.ids), float(_TRACE_BLOCK_TOKENS)
        num_tokens = request.num_tokens or count * block_tokens
        if count and not (count - 1) * block_tokens < num_tokens <= count * block_tokens:
            block_tokens = num_tokens / count
        self.prefix.add(request.ids, num_tokens, block_tokens)

    def _add_inputs(self, logged: Logged, keyed: Keyed, api: PerInputApi) -> None:
        stream, inputs = self.layers[api.layer], api.inputs(keyed.query)
        lengths = [len(given) / CHARS_PER_TOKEN if isinstance(given, str) else len(given) for given in inputs]
        total = sum(lengths) or 1
        money = self._money(logged, keyed, logged.usage or Usage(round(total)))
        tokens = logged.usage.total if logged.usage else total
        self.tokens_are_estimated |= logged.usage is None
        for identity, length in zip(api.identities(keyed.query), lengths, strict=True):
            key, share = keyed.key(identity), length / total
            number = stream.number_of(key)
            if not self._is_left_out(logged, keyed, stream, number):
                if number is None:
                    size = OVERHEAD_BYTES + _TYPICAL_VECTOR_BYTES + length * CHARS_PER_TOKEN
                    number = stream.add_key(key, tokens * share, money * share, logged.seconds * share, size)
                stream.use(number, logged.time)

    def _add_request(self, logged: Logged, keyed: Keyed) -> None:
        stream, key = self.layers[keyed.api.layer], keyed.key()
        number = stream.number_of(key)
        if self._is_left_out(logged, keyed, stream, number):
            return
        if number is None:
            usage = logged.usage or Usage()
            if isinstance(keyed.api, TextApi):
                usage = self._add_prompt(logged, keyed, keyed.api)
            money = self._money(logged, keyed, usage)
            number = stream.add_key(key, usage.total, money, logged.seconds, logged.entry_bytes)
        stream.use(number, logged.time)

    def _add_prompt(self, logged: Logged, keyed: Keyed, api: TextApi) -> Usage:
        """The layers behind the exact one see only what it misses."""
        if len(self.questions) < self._max_questions and self._question_bytes < _MAX_SEMANTIC_BYTES:
            self._question_bytes += len(logged.body) + len(logged.answer or "")
            self.questions.append((logged, self.layers[api.layer].num_keys))
            logged.row = None
        self.num_messages_api += api.needs_breakpoints
        text = shrink_media("".join([f"<{part.role}>{part.text}" for part in api.prefix(keyed.query)]))
        usage = logged.usage
        if usage is None:
            self.tokens_are_estimated = True
            usage = Usage(-(-len(text) // CHARS_PER_TOKEN), len(logged.answer or "") // CHARS_PER_TOKEN)
        if len(self.prefix.chains.blocks) < MAX_TEXT_BLOCKS:
            num_tokens = usage.total - usage.output
            price = self._prices.price(keyed.query.model)
            saving = price.of(Usage(input=1)) - price.of(Usage(cache_read=1)) if price else 0.0
            block_tokens = num_tokens * BLOCK_TOKENS * CHARS_PER_TOKEN / max(len(text), 1)
            self.prefix.add(_block_ids(keyed, text), num_tokens, block_tokens, saving)
        return usage

    def _money(self, logged: Logged, keyed: Keyed, usage: Usage) -> float:
        return self._prices.money(logged, keyed.query.model, usage) or 0.0

    def _is_left_out(self, logged: Logged, keyed: Keyed, stream: KeyStream, number: int | None) -> bool:
        """Counts a request that neither hits nor adds an entry. The report studies expiry separately."""
        now, layer = logged.time or 0.0, keyed.api.layer
        stored_at = now if number is None else min(now, stream.stored_at[number])
        entry = Entry(
            key="", layer=layer, value=b"", created_at=stored_at, fresh_until=FOREVER, keep_until=FOREVER
        )
        decision = decide(keyed.request, None if number is None else Candidate(entry), now)
        if isinstance(decision, Serve):
            return False
        if not isinstance(decision, Forward):
            reason: str = Reason.ONLY_IF_CACHED
        elif not decision.store_as:
            reason = "no-store"
        elif number is not None:
            reason = decision.reason
            stream.stored_at[number] = now
        elif logged.failed:
            reason = "failed"
        else:
            stream.stored_at.append(now)
            return False
        stream.bypassed[reason] += 1
        return True


def _block_ids(keyed: Keyed, text: str) -> list[int]:
    step, ids = BLOCK_TOKENS * CHARS_PER_TOKEN, []
    if len(text) >= step:
        hasher = blake3(ascii((keyed.tenant, keyed.context.scope.namespace, keyed.query.model)).encode())
        for end in range(step, len(text) + 1, step):
            hasher.update(text[end - step : end].encode("utf-8", "surrogatepass"))
            ids.append(int.from_bytes(hasher.digest(7)))
    return ids
