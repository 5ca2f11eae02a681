"""Writes the engine's deltas as OpenAI's chat and completion replies, whole or streamed."""

import secrets
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from rehit.engine.sequence import Delta, Generation

Json = dict[str, Any]


class ReplyWriter:
    def __init__(self, model: str, is_chat: bool, created: float, spell: Callable[[int], str]) -> None:
        self._is_chat, self._spell = is_chat, spell
        name = f"{'chatcmpl' if is_chat else 'cmpl'}-{secrets.token_hex(12)}"
        self._envelope = {"id": name, "created": int(created), "model": model}
        self._offsets: dict[int, int] = {}  # characters written, by choice

    def whole(self, choices: Sequence[list[Delta]], usage: Json) -> Json:
        written = []
        for index, deltas in enumerate(choices):
            text = "".join(delta.text for delta in deltas)
            message = {"role": "assistant", "content": text, "refusal": None}
            written.append(
                self._choice(index, {"message": message} if self._is_chat else {"text": text}, deltas)
            )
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
        if delta.text or delta.logprobs:
            choice = self._choice(index, {"delta": {"content": delta.text}}, [delta])
            choices.append(choice | {"finish_reason": None})
        if delta.finish_reason:
            choices.append(blank | {"finish_reason": delta.finish_reason})
        return [self.chunk([choice]) for choice in choices]

    def chunk(self, choices: list[Json]) -> Json:
        kind = "chat.completion.chunk" if self._is_chat else "text_completion"
        return self._envelope | {"object": kind, "choices": choices}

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


def usage_of(generations: Sequence[Generation], completion_tokens: int) -> Json:
    prompt_tokens = sum(len(generation.prompt.token_ids) for generation in generations)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens or 0 for each in generations)},
    }
