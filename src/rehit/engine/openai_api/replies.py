"""Writes the engine's pieces as OpenAI's chat and completion replies, whole or streamed."""

import secrets
from collections.abc import Callable, Sequence
from typing import Any

from rehit.engine.sequence import Generation, Piece

Json = dict[str, Any]


class Writer:
    def __init__(self, model: str, is_chat: bool, created: float, spell: Callable[[int], str]) -> None:
        self._is_chat, self._spell = is_chat, spell
        name = f"{'chatcmpl' if is_chat else 'cmpl'}-{secrets.token_hex(12)}"
        self._envelope = {"id": name, "created": int(created), "model": model}
        self._offsets: dict[int, int] = {}  # characters written, by choice

    def whole(self, choices: Sequence[list[Piece]], usage: Json) -> Json:
        written = []
        for index, pieces in enumerate(choices):
            text = "".join(piece.text for piece in pieces)
            message = {"role": "assistant", "content": text, "refusal": None}
            written.append(
                self._choice(index, {"message": message} if self._is_chat else {"text": text}, pieces)
            )
        kind = "chat.completion" if self._is_chat else "text_completion"
        return self._envelope | {"object": kind, "choices": written, "usage": usage}

    def chunks(self, index: int, piece: Piece) -> list[Json]:
        choices = []
        if not self._is_chat:
            if piece.text or piece.odds or piece.finish_reason:
                choices.append(self._choice(index, {"text": piece.text}, [piece]))
        else:
            blank = {"index": index, "delta": {}, "logprobs": None, "finish_reason": None}
            if index not in self._offsets:
                self._offsets[index] = 0
                choices.append(blank | {"delta": {"role": "assistant", "content": ""}})
            if piece.text or piece.odds:
                choices.append(
                    self._choice(index, {"delta": {"content": piece.text}}, [piece]) | {"finish_reason": None}
                )
            if piece.finish_reason:
                choices.append(blank | {"finish_reason": piece.finish_reason})
        return [self.chunk([choice]) for choice in choices]

    def chunk(self, choices: list[Json]) -> Json:
        kind = "chat.completion.chunk" if self._is_chat else "text_completion"
        return self._envelope | {"object": kind, "choices": choices}

    def _choice(self, index: int, content: Json, pieces: list[Piece]) -> Json:
        logprobs = None
        if pieces[0].odds:
            logprobs = (
                self._chat_logprobs(pieces) if self._is_chat else self._completion_logprobs(index, pieces)
            )
        return {"index": index, **content, "logprobs": logprobs, "finish_reason": pieces[-1].finish_reason}

    def _chat_logprobs(self, pieces: list[Piece]) -> Json:
        def entry(token: int, logprob: float) -> Json:
            text = self._spell(token)
            return {
                "token": text,
                "logprob": logprob,
                "bytes": None if "\ufffd" in text else list(text.encode()),
            }

        content = [
            entry(piece.token_ids[0], odds.chosen)
            | {"top_logprobs": [entry(*pair) for pair in odds.likeliest]}
            for piece in pieces
            if (odds := piece.odds)
        ]
        return {"content": content, "refusal": None}

    def _completion_logprobs(self, index: int, pieces: list[Piece]) -> Json:
        columns: dict[str, list[Any]] = {
            "tokens": [],
            "token_logprobs": [],
            "top_logprobs": [],
            "text_offset": [],
        }
        for piece in pieces:
            assert piece.odds is not None
            text, offset = self._spell(piece.token_ids[0]), self._offsets.get(index, 0)
            self._offsets[index] = offset + len(text)
            likeliest: dict[str, float] = {}
            # Parts of characters are spelt alike; the first stays.
            for token, logprob in piece.odds.likeliest:
                likeliest.setdefault(self._spell(token), logprob)
            for column, value in zip(
                columns.values(), (text, piece.odds.chosen, likeliest, offset), strict=True
            ):
                column.append(value)
        return columns


def usage_of(generations: Sequence[Generation], completion_tokens: int) -> Json:
    prompt_tokens = sum(len(generation.prompt.token_ids) for generation in generations)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {
            "cached_tokens": sum(generation.cached_tokens or 0 for generation in generations)
        },
    }
