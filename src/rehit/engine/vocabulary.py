"""A model's tokenizer and chat template."""

import json
import re
import secrets
from functools import cached_property
from typing import Any, NoReturn

from jinja2 import Template, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

from rehit.core.errors import ConfigError, InputError
from rehit.engine.models.checkpoint import Checkpoint, read_json

Message = dict[str, str]

# Random markers that survive a chat template, and that a caller cannot forge.
CUT, _DISGUISE = secrets.token_hex(16), secrets.token_hex(8)


class Vocabulary:
    """Encodes text and chats into tokens, and decodes tokens."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._name, folder = checkpoint.name, checkpoint.folder
        self._path = folder / "tokenizer.json"
        self._tokenizer = self._read_tokenizer() if self._path.is_file() else None
        settings = read_json(folder / "special_tokens_map.json") | read_json(folder / "tokenizer_config.json")
        self._named_tokens = {
            name: value.get("content") if isinstance(value, dict) else value
            for name, value in settings.items()
            if name.endswith("_token") and isinstance(value, str | dict)
        }
        template_file = folder / "chat_template.jinja"
        source = (
            template_file.read_text("utf-8") if template_file.is_file() else settings.get("chat_template")
        )
        if isinstance(source, list):
            source = next((named["template"] for named in source if named["name"] == "default"), None)
        self._template = _compile(source) if source else None

        ends = read_json(folder / "generation_config.json").get("eos_token_id")
        ends = checkpoint.fields.get("eos_token_id") if ends is None else ends
        self.end_ids = frozenset(ends if isinstance(ends, list) else [ends]) - {None}
        added = self._tokenizer.get_added_tokens_decoder().values() if self._tokenizer else ()
        specials = sorted((token.content for token in added if token.special), key=len, reverse=True)
        self._special = re.compile(f"({'|'.join(map(re.escape, specials)) or '(?!)'})")

    @property
    def has_template(self) -> bool:
        return self._template is not None

    @cached_property
    def longest_token(self) -> int:
        """The length of the longest token, in characters."""
        return max(map(len, self._text_tokenizer().get_vocab()))

    def encode(self, text: str, *, as_start: bool = True) -> list[int]:
        """`as_start` adds what the tokenizer puts before a text, such as a beginning-of-sequence token."""
        return _encode(self._text_tokenizer(), text, as_start)

    def decode(self, token_ids: list[int]) -> str:
        return self._tokenizer.decode(token_ids, skip_special_tokens=True) if self._tokenizer else ""

    def spell(self, token_id: int) -> str:
        return self._tokenizer.decode([token_id], skip_special_tokens=False) if self._tokenizer else ""

    def encode_chat(self, messages: list[Message]) -> list[int]:
        (token_ids,) = self.encode_cut_chat(messages)
        return token_ids

    def encode_cut_chat(self, messages: list[Message]) -> list[list[int]]:
        """Encode a chat, split at each CUT. Special tokens inside a message stay plain text."""

        def disguise(value: str) -> str:
            return self._special.sub(lambda match: _DISGUISE.join(match[0]), value)

        text = self._render([{name: disguise(value) for name, value in each.items()} for each in messages])
        return list(map(self._encode_rendered, text.split(CUT)))

    def _encode_rendered(self, text: str) -> list[int]:
        if _DISGUISE not in text:
            return self.encode(text, as_start=False)
        token_ids = []
        for index, piece in enumerate(self._special.split(text)):
            tokenizer = self._text_tokenizer() if index % 2 else self._literal_tokenizer
            token_ids += _encode(tokenizer, piece.replace(_DISGUISE, ""), False)
        return token_ids

    def _render(self, messages: list[Message]) -> str:
        if self._template is None:
            raise InputError(f"{self._name} has no chat template; send a plain prompt to /v1/completions")
        try:
            return self._template.render(messages=messages, add_generation_prompt=True, **self._named_tokens)
        except (TemplateError, TypeError) as error:
            raise InputError(f"the chat template of {self._name} refuses these messages: {error}") from error

    def _text_tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise InputError(f"{self._name} has no tokenizer.json, so it takes only token ids")
        return self._tokenizer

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


def _compile(source: str) -> Template:
    """Compile a chat template. It gets no clock, since a cached answer must not depend on the date."""

    def refuse(message: str) -> NoReturn:
        raise TemplateError(message)

    def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.globals["raise_exception"] = refuse
    environment.filters["tojson"] = to_json
    source = re.sub(r"(\{%-?\s*)generation\b", r"\1if true", source)  # these tags only mark text for training
    try:
        return environment.from_string(re.sub(r"(\{%-?\s*)endgeneration\b", r"\1endif", source))
    except TemplateError as error:
        raise ConfigError(f"the model's chat template is not valid: {error}") from error
