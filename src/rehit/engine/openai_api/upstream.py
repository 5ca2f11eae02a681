"""The embedded engine as an upstream that speaks OpenAI's chat completions, completions and models."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import PurePath
from typing import Any
from urllib.parse import unquote

from rehit.core.errors import InputError, RehitError
from rehit.core.extras import needs_extra
from rehit.engine.options import EngineOptions
from rehit.pipeline.exchange import Call, PagedUpstream, Reply, UpstreamError
from rehit.protocols.base import BadRequest
from rehit.protocols.errors import default_error
from rehit.protocols.json_text import dumps
from rehit.protocols.openai.chat import ChatApi
from rehit.protocols.openai.completions import CompletionsApi
from rehit.protocols.registry import find_api
from rehit.protocols.sse import DONE, SSE, event
from rehit.stores.tiered.store import TieredStore

with needs_extra("engine", "--model"):
    from rehit.engine.openai_api.replies import ReplyWriter, usage_of
    from rehit.engine.openai_api.requests import CompletionRequest, read_request
    from rehit.engine.prompts import ContextError
    from rehit.engine.runtime import Runtime
    from rehit.engine.sequence import Delta, Generation, Prompt

_JSON = (b"content-type", b"application/json")


class EngineUpstream(PagedUpstream):
    """Answers the pipeline's requests with the embedded engine, in place of a remote provider."""

    def __init__(self, model: str, options: EngineOptions, store: TieredStore) -> None:
        """Downloads, loads and compiles the model, so it may take a while."""
        self.model = model
        self._runtime = Runtime(model, options, store)
        self._created = int(store.clock())
        self._capacity = options.max_batch + options.max_queue
        self._active: set[_ReplyStream] = set()
        # Refuse other model names, or this model's answer would be cached and priced as another's.
        self._names = {"", "default", model.casefold(), PurePath(model).name.casefold()}

    @property
    def service(self) -> str:
        return f"engine:{self._runtime.identity}"

    async def send(self, call: Call) -> Reply:
        request = call.request
        api = call.api or find_api(request.method, request.path)
        try:
            if not isinstance(api, ChatApi | CompletionsApi):
                return self._describe(request.method, unquote(request.path).rstrip("/"))
            is_chat = isinstance(api, ChatApi)
            query = call.query or api.parse(request.body, {})
            if query is None or not query.body:
                needed = "a list of messages" if is_chat else "a prompt"
                raise InputError(f"the body must be a JSON object with {needed}")
            self._check_name(query.body.get("model"))
            return await self._generate(call, read_request(query.body, is_chat, self._runtime.defaults))
        except RehitError as error:
            status = _status_of(error)
            headers = [_JSON, (b"retry-after", b"1")] if status == 429 else [_JSON]
            return Reply(status, headers, (api.error_body if api else default_error)(status, str(error)))

    async def aclose(self) -> None:
        await asyncio.to_thread(self._runtime.close)

    def _check_name(self, name: Any) -> None:
        if not isinstance(name, str | None) or (name or "").casefold() not in self._names:
            raise BadRequest(
                f"the model {name!r:.200} is not here; ask for {self.model!r}, or 'default'", 404
            )

    def _check_health(self) -> None:
        if failure := self._runtime.failure:
            raise BadRequest(failure, 503)

    def _describe(self, method: str, path: str) -> Reply:
        if path == "/health":  # where routers look for it
            self._check_health()
            return Reply(200, [_JSON], dumps({"status": "ok"}))
        _, is_models, name = f"{path}/".partition("/models/")
        if method not in ("GET", "HEAD") or not is_models:
            routes = "POST /v1/chat/completions, POST /v1/completions and GET /v1/models"
            raise BadRequest(
                f"the embedded engine does not serve {method} {path:.200}; it serves {routes}", 404
            )
        if name and name.strip("/") != self.model.strip("/"):
            self._check_name(name.rstrip("/"))
        model = {
            "id": self.model,
            "object": "model",
            "created": self._created,
            "owned_by": "rehit",
            "max_model_len": self._runtime.prompts.max_tokens,
        }
        return Reply(200, [_JSON], dumps(model if name else {"object": "list", "data": [model]}))

    async def _generate(self, call: Call, completion: CompletionRequest) -> Reply:
        self._check_health()
        if (count := len(self._active)) >= self._capacity:
            raise BadRequest(f"the engine is overloaded: {count} requests are running or queued", 429)
        runtime = self._runtime
        writer = ReplyWriter(self.model, completion, runtime.clock(), runtime.vocabulary)
        run = _ReplyStream(completion, writer, self._active.discard)
        self._active.add(run)
        try:
            began_at = call.began_at or runtime.clock()
            for index, prompt in enumerate(await asyncio.to_thread(self._encode, completion)):
                listener = partial(run.on_delta, index * completion.sampling.n)
                run.generations.append(
                    runtime.prepare(prompt, completion.sampling, call.scope, began_at, listener)
                )
            runtime.start(run.generations)
            if completion.stream:
                return Reply(200, [(b"content-type", SSE.content_type.encode())], run)
            return Reply(200, [_JSON], await run.whole())
        except BaseException:
            await run.aclose()
            raise

    def _encode(self, completion: CompletionRequest) -> list[Prompt]:
        prompts, chat, constraint = self._runtime.prompts, completion.chat, completion.constraint
        if chat is None:
            encoded = list(map(prompts.plain, completion.prompts))
        elif completion.parts:
            encoded = [prompts.blended_chat(chat, completion.parts, completion.recompute)]
        else:
            encoded = [prompts.chat(chat)]
        # The prompt holds the schemas, so its length has limited their size.
        grammar = self._runtime.grammars.compile(constraint) if constraint else None
        prediction = prompts.prediction(completion.prediction) if completion.prediction else None
        return [
            each._replace(grammar=grammar, prediction=prediction, salt=completion.salt) for each in encoded
        ]


@dataclass(eq=False)
class _ReplyStream:
    """Carries one request's deltas from the engine's thread to the event loop."""

    _completion: CompletionRequest
    _writer: ReplyWriter
    _on_end: Callable[["_ReplyStream"], None]

    def __post_init__(self) -> None:
        self.generations: list[Generation] = []
        self._loop = asyncio.get_running_loop()
        self._batches: asyncio.Queue[list[tuple[int, Delta]] | Exception] = asyncio.Queue()
        self._unsent: list[tuple[int, Delta]] = []
        self._num_tokens = 0

    def on_delta(self, first_index: int, delta: Delta | Exception) -> None:
        """Runs on the engine's thread. Wakes the event loop only when there is something to send."""
        with suppress(RuntimeError):  # the loop has closed
            if isinstance(delta, Exception):
                self._loop.call_soon_threadsafe(self._batches.put_nowait, delta)
                return
            self._unsent.append((first_index + delta.choice, delta))
            if self._completion.stream or delta.finish_reason:
                batch, self._unsent = self._unsent, []
                self._loop.call_soon_threadsafe(self._batches.put_nowait, batch)

    async def whole(self) -> bytes:
        choices: list[list[Delta]] = [[] for _ in range(self._completion.num_choices)]
        async for index, delta in self._deltas():
            choices[index].append(delta)
        return dumps(self._writer.whole(choices, usage_of(self.generations, self._num_tokens)))

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            async for index, delta in self._deltas():
                if chunks := self._writer.chunks(index, delta):
                    yield b"".join(map(event, chunks))
        except RehitError as error:
            raise UpstreamError(str(error), _status_of(error)) from error
        usage = self._writer.chunk([]) | {"usage": usage_of(self.generations, self._num_tokens)}
        yield event(usage) + DONE if self._completion.streams_usage else DONE

    async def aclose(self) -> None:
        for generation in self.generations:
            generation.is_cancelled = True
        self._on_end(self)

    async def _deltas(self) -> AsyncIterator[tuple[int, Delta]]:
        num_open = self._completion.num_choices
        while num_open:
            batch = await self._batches.get()
            if isinstance(batch, Exception):
                raise batch
            for index, delta in batch:
                self._num_tokens += len(delta.token_ids)
                num_open -= delta.finish_reason is not None
                yield index, delta
        await self.aclose()


def _status_of(error: RehitError) -> int:
    if isinstance(error, InputError):
        return error.status if isinstance(error, BadRequest) else 400
    return 503 if isinstance(error, ContextError) else 500
