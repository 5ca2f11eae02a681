"""A model's tokenizer and chat template."""

import re
import secrets
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer

from rehit.core.errors import ConfigError, InputError
from rehit.engine.models.checkpoint import Checkpoint, read_json
from rehit.engine.text.template import Chat, ChatTemplate

# Random markers that survive a chat template, and that a caller cannot forge.
CUT, _DISGUISE = secrets.token_hex(16), secrets.token_hex(8)


class Vocabulary:
    """Encodes text and chats into tokens, and decodes tokens."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._name, folder = checkpoint.name, checkpoint.folder
        self._path = folder / "tokenizer.json"
        self._tokenizer = self._read_tokenizer() if self._path.is_file() else None
        ends: Any = checkpoint.generation.get("eos_token_id")
        ends = checkpoint.fields.get("eos_token_id") if ends is None else ends
        self.end_ids: frozenset[int] = frozenset(ends if isinstance(ends, list) else [ends]) - {None}

        settings = read_json(folder / "special_tokens_map.json") | read_json(folder / "tokenizer_config.json")
        named_tokens = {
            name: value.get("content") if isinstance(value, dict) else value
            for name, value in settings.items()
            if name.endswith("_token") and isinstance(value, str | dict)
        }
        file = folder / "chat_template.jinja"
        source: Any = file.read_text("utf-8") if file.is_file() else settings.get("chat_template")
        is_named = isinstance(source, list)
        sources = {each["name"]: each["template"] for each in source} if is_named else {"default": source}
        self.has_template = bool(sources.get("default"))
        if self.has_template:
            ends = list(filter(None, map(self.spell, self.end_ids)))
            self._template = ChatTemplate(sources, named_tokens, ends)
        added = self._tokenizer.get_added_tokens_decoder().values() if self._tokenizer else ()
        specials = sorted((token.content for token in added if token.special), key=len, reverse=True)
        self._special = re.compile(f"({'|'.join(map(re.escape, specials)) or '(?!)'})")

    @property
    def template(self) -> ChatTemplate:
        if not self.has_template:
            raise InputError(f"{self._name} has no chat template; send a plain prompt to /v1/completions")
        return self._template

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise InputError(f"{self._name} has no tokenizer.json, so it takes only token ids")
        return self._tokenizer

    @cached_property
    def longest_token(self) -> int:
        """The length of the longest token, in characters."""
        return max(map(len, self.tokenizer.get_vocab()))

    def encode(self, text: str, *, as_start: bool = True) -> list[int]:
        """`as_start` adds what the tokenizer puts before a text, such as a beginning-of-sequence token."""
        return _encode(self.tokenizer, text, as_start)

    def decode(self, token_ids: list[int], skips_special: bool = True) -> str:
        return self._tokenizer.decode(token_ids, skip_special_tokens=skips_special) if self._tokenizer else ""

    def spell(self, token_id: int) -> str:
        return self.decode([token_id], skips_special=False)

    def render(self, chat: Chat) -> str:
        """The chat's text, for `encode_rendered`. A special token's spelling in a request stays text."""
        try:
            return self.template.render(Chat(*self._disguised(chat)))
        except RecursionError:
            raise InputError("the request is nested too deeply") from None

    def encode_rendered(self, text: str) -> list[int]:
        if _DISGUISE not in text:
            return self.encode(text, as_start=False)
        token_ids = []
        for index, piece in enumerate(self._special.split(text)):
            tokenizer = self.tokenizer if index % 2 else self._literal_tokenizer
            token_ids += _encode(tokenizer, piece.replace(_DISGUISE, ""), False)
        return token_ids

    def _disguised(self, value: Any) -> Any:
        """The JSON value, with a marker inside every special token that its strings spell."""
        if isinstance(value, str):
            return self._special.sub(lambda match: _DISGUISE.join(match[0]), value)
        if isinstance(value, dict):
            return {self._disguised(key): self._disguised(item) for key, item in value.items()}
        return list(map(self._disguised, value)) if isinstance(value, list | tuple) else value

    @cached_property
    def _literal_tokenizer(self) -> Tokenizer:
        tokenizer = self._read_tokenizer()
        tokenizer.encode_special_tokens = True
        return tokenizer

    def _read_tokenizer(self) -> Tokenizer:
        try:
            tokenizer = Tokenizer.from_file(str(self._path))
        except Exception as error:  # the library raises no narrower kind
            raise ConfigError(f"cannot read {self._path}: {error}") from error
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer


def _encode(tokenizer: Tokenizer, text: str, as_start: bool) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError("the text is not valid Unicode: it holds half of a surrogate pair") from error
    # Unlike `encode`, the batch call lets go of the GIL.
    token_ids: list[int] = tokenizer.encode_batch_fast([text], add_special_tokens=as_start)[0].ids
    return token_ids
