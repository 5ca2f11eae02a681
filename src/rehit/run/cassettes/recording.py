"""One cassette file: a request and its answer as a reviewer reads them, and the bytes that replay it."""

import re
from base64 import b64decode, b64encode
from collections.abc import Collection
from pathlib import Path
from typing import Any

import msgspec
import yaml
from blake3 import blake3

from rehit.core.errors import InputError
from rehit.protocols.base import Answer, Api, ParsedRequest
from rehit.protocols.text import TextApi

CASSETTE_VERSION = 1
MAX_FILE_BYTES = 100_000_000

_MAX_NESTING = 1000
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_HEADING = "# Recorded by rehit. Only `replay` is served; delete this file to record the call again.\n"
_BASE64 = re.compile(r"(?<![A-Za-z0-9+/])[A-Za-z0-9+/]{500,}={0,2}")
_PLACEHOLDER = re.compile(r".{0,7}|[a-z]{8,11}")  # such as `none` or `anything`, which an answer may also say


class Replay(msgspec.Struct, omit_defaults=True, kw_only=True):
    body: str = ""
    body_base64: str = ""  # for a reply that is not text
    form: str = ""
    is_stream: bool = False
    echo: str | None = ""
    offline_only: str = ""  # why a run that may call the upstream does not use this recording
    content_type: str  # last and required, so that a file which is cut short is noticed

    @property
    def data(self) -> bytes:
        return b64decode(self.body_base64, validate=True) if self.body_base64 else self.body.encode()


class Recording(msgspec.Struct, omit_defaults=True, kw_only=True):
    rehit_cassette: int
    request: dict[str, Any]
    answer: Any = None
    replay: Replay

    def text(self, secrets: Collection[str]) -> str:
        """The file's text, without any of the caller's credentials, wherever they appear."""
        text = _HEADING + as_yaml(msgspec.to_builtins(self))
        for secret in secrets:
            if not _PLACEHOLDER.fullmatch(secret):
                text = text.replace(secret, "REDACTED")
        return text


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        """Several lines stay several lines, so that a diff shows the one that changed."""
        is_block = "\n" in text and not re.search("[\x85\u2028\u2029]", text)
        return self.represent_scalar(
            "tag:yaml.org,2002:str", text, "|" if is_block else '"' if "\x85" in text else None
        )

    def analyze_scalar(self, scalar: str) -> Any:
        # A block can hold tabs and spaces at the ends of lines, although the library would quote the text.
        analysis = super().analyze_scalar(scalar)
        if "\n" in scalar and scalar.strip() and scalar.replace("\n", "").replace("\t", "").isprintable():
            analysis.allow_block = not scalar.startswith("\t")
        return analysis

    def ignore_aliases(self, data: Any) -> bool:
        return True


_Dumper.add_representer(str, _Dumper.represent_text)


def as_yaml(value: Any) -> str:
    return str(yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1 << 30))


def shown_request(
    route: str, api: Api | None, query: ParsedRequest | None, labels: dict[str, Any]
) -> dict[str, Any]:
    """What counts in the key, less what ignore rules leave out. Media stand as a hash."""
    shown: dict[str, Any] = {"route": route, **{name: value for name, value in labels.items() if value}}
    if query is not None:
        shown["fields"] = dict(query.canonical)
        if isinstance(api, TextApi):
            prompt = api.prefix(msgspec.structs.replace(query, body=query.canonical))
            shown["prompt"] = [
                {part.role or part.label: part.text} for part in prompt if part.label != "tools"
            ]
            shown["fields"] = {
                n: v for n, v in query.canonical.items() if n not in (api.prompt_field, api.system_field)
            }
    shortened: dict[str, Any] = _shortened(shown)
    return shortened


def shown_answer(api: Api | None, answer: Answer) -> Any:
    content = api.content(answer) if isinstance(api, TextApi) else None
    if content is None:
        return None
    return _shortened({"text": content.text, "calls": list(content.calls)} if content.calls else content.text)


def replay_of(answer: Answer, is_stream: bool, offline_only: str) -> Replay:
    replay = Replay(
        form=answer.form,
        is_stream=is_stream,
        echo=answer.echo,
        offline_only=offline_only,
        content_type=answer.content_type,
    )
    try:
        replay.body = answer.body.decode()
    except UnicodeDecodeError:
        replay.body_base64 = b64encode(answer.body).decode()
    return replay


def read_recording(path: Path) -> Recording:
    """Raises InputError, which names the file."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ValueError("it is over 100 MB")
        data = path.read_bytes()
        _check_nesting(data)
        fields = yaml.load(data, _LOADER)
        if isinstance(fields, dict) and fields.get("rehit_cassette", CASSETTE_VERSION) != CASSETTE_VERSION:
            raise InputError(
                f"the cassette {path} has format {fields['rehit_cassette']}; upgrade rehit to read it"
            )
        recording = msgspec.convert(fields, Recording)
        if not (
            recording.replay.data
            and recording.replay.content_type.isascii()
            and recording.replay.content_type.isprintable()
        ):
            raise ValueError("its reply is empty, or has no valid content type")
    except InputError:
        raise
    except (OSError, ValueError, yaml.YAMLError, msgspec.ValidationError, RecursionError) as error:
        raise damaged(path, " ".join(str(error).split())[:200]) from None
    return recording


def _check_nesting(data: bytes) -> None:
    """The fast loader would crash on deep nesting. Each level takes a mark, and most files have few."""
    depth = 0
    if sum(map(data.count, b"[{-:?")) > _MAX_NESTING:
        for event in yaml.parse(data, _LOADER):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > _MAX_NESTING:
                raise ValueError(f"it is nested deeper than {_MAX_NESTING} levels")


def damaged(path: Path, cause: str) -> InputError:
    return InputError(f"the cassette {path} is damaged ({cause}); restore it, or delete it and record again")


def _shortened(value: Any) -> Any:
    if isinstance(value, dict):
        return {_shortened(name): _shortened(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_shortened, value))
    if not isinstance(value, str):
        return value
    text = value.encode(errors="replace").decode()
    return _BASE64.sub(
        lambda found: f"<{len(found[0])} characters of base64, {blake3(found[0].encode()).hexdigest(6)}>",
        text,
    )
