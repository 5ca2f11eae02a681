"""Writes the engine's deltas as OpenAI's chat and completion replies, whole or streamed."""

import secrets
from collections.abc import Sequence
from functools import partial
from typing import Any

from rehit.engine.openai_api.requests import CompletionRequest
from rehit.engine.sequence import Delta, Generation
from rehit.engine.text.calls import CallDelta, CallParser
from rehit.engine.text.vocabulary import Vocabulary

Json = dict[str, Any]


class ReplyWriter:
    def __init__(
        self, model: str, request: CompletionRequest, created: float, vocabulary: Vocabulary
    ) -> None:
        self._is_chat = is_chat = request.chat is not None
        self._vocabulary, self._spell = vocabulary, vocabulary.spell
        self._tools = request.constraint.tools if request.constraint else {}
        self._parsers: dict[int, CallParser] = {}  # by choice
        name = f"{'chatcmpl' if is_chat else 'cmpl'}-{secrets.token_hex(12)}"
        self._envelope = {"id": name, "created": int(created), "model": model}
        self._offsets: dict[int, int] = {}  # characters written, by choice

    def whole(self, choices: Sequence[list[Delta]], usage: Json) -> Json:
        written = []
        for index, deltas in enumerate(choices):
            text = "".join(delta.text for delta in deltas)
            text, calls, reason = self._parse(index, text, deltas[-1].finish_reason)
            message: Json = {"role": "assistant", "content": text, "refusal": None}
            if calls:
                message |= {"content": text or None, "tool_calls": list(_tool_calls(calls).values())}
            content = {"message": message} if self._is_chat else {"text": text}
            written.append(self._choice(index, content, deltas) | {"finish_reason": reason})
        kind = "chat.completion" if self._is_chat else "text_completion"
        return self._envelope | {"object": kind, "choices": written, "usage": usage}

    def chunks(self, index: int, delta: Delta) -> list[Json]:
        if not self._is_chat:
            has_news = delta.text or delta.logprobs or delta.finish_reason
            return [self.chunk([self._choice(index, {"text": delta.text}, [delta])])] if has_news else []
        blank, choices = {"index": index, "delta": {}, "logprobs": None, "finish_reason": None}, []
        if index not in self._offsets:
            self._offsets[index] = 0
            choices.append(blank | {"delta": {"role": "assistant", "content": ""}})
        text, calls, reason = self._parse(index, delta.text, delta.finish_reason)
        if text or delta.logprobs:
            choices.append(
                self._choice(index, {"delta": {"content": text}}, [delta]) | {"finish_reason": None}
            )
        if calls:
            numbered = [{"index": number, **call} for number, call in _tool_calls(calls).items()]
            choices.append(blank | {"delta": {"tool_calls": numbered}})
        if reason:
            choices.append(blank | {"finish_reason": reason})
        return [self.chunk([choice]) for choice in choices]

    def chunk(self, choices: list[Json]) -> Json:
        kind = "chat.completion.chunk" if self._is_chat else "text_completion"
        return self._envelope | {"object": kind, "choices": choices}

    def _parse(self, index: int, text: str, reason: str | None) -> tuple[str, list[CallDelta], str | None]:
        """Split a choice's next text into content and tool calls, and settle its finish reason."""
        if not self._tools:
            return text, [], reason
        if index not in self._parsers:
            self._parsers[index] = CallParser(self._vocabulary.template.call_format, self._tools)
        parser = self._parsers[index]
        text, calls = parser.add(text, is_last=reason is not None)
        has_called = reason == "stop" and parser.num_calls and not parser.is_in_arguments
        return text, calls, "tool_calls" if has_called else reason

    def _choice(self, index: int, content: Json, deltas: list[Delta]) -> Json:
        write = self._chat_logprobs if self._is_chat else partial(self._completion_logprobs, index)
        logprobs = write(deltas) if deltas[0].logprobs else None
        return {"index": index, **content, "logprobs": logprobs, "finish_reason": deltas[-1].finish_reason}

    def _chat_logprobs(self, deltas: list[Delta]) -> Json:
        def entry(token: int, logprob: float) -> Json:
            text = self._spell(token)
            data = None if "\ufffd" in text else list(text.encode())
            return {"token": text, "logprob": logprob, "bytes": data}

        content = [
            entry(delta.token_ids[0], logprobs.chosen)
            | {"top_logprobs": [entry(*pair) for pair in logprobs.top]}
            for delta in deltas
            if (logprobs := delta.logprobs)
        ]
        return {"content": content, "refusal": None}

    def _completion_logprobs(self, index: int, deltas: list[Delta]) -> Json:
        rows = []
        for delta in deltas:
            assert delta.logprobs is not None
            text, offset = self._spell(delta.token_ids[0]), self._offsets.get(index, 0)
            self._offsets[index] = offset + len(text)
            top: dict[str, float] = {}
            # Tokens that are partial characters decode to the same text. Keep the likeliest.
            for token, logprob in delta.logprobs.top:
                top.setdefault(self._spell(token), logprob)
            rows.append((text, delta.logprobs.chosen, top, offset))
        names = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        return {name: [row[column] for row in rows] for column, name in enumerate(names)}


def _tool_calls(deltas: list[CallDelta]) -> dict[int, Json]:
    """Join the deltas of each call. Only a call's start has an id and a name."""
    calls: dict[int, Json] = {}
    for number, name, arguments in deltas:
        if name:
            function = {"name": name, "arguments": ""}
            calls[number] = {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}
        calls.setdefault(number, {"function": {"arguments": ""}})["function"]["arguments"] += arguments
    return calls


def usage_of(generations: Sequence[Generation], completion_tokens: int) -> Json:
    prompt_tokens = sum(len(generation.prompt.token_ids) for generation in generations)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens or 0 for each in generations)},
    }
