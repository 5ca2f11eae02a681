"""Fills a settings struct from flags, `REHIT_*` variables and a file's table, in that order of priority."""

import difflib
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Annotated, Any, NamedTuple, TypeVar, get_args, get_origin, get_type_hints

import msgspec

from rehit.core.errors import ConfigError
from rehit.core.units import parse_duration, parse_size

Settings = TypeVar("Settings", bound=msgspec.Struct)

Duration = Annotated[float, parse_duration]
Size = Annotated[int, parse_size]

_YES, _NO = ("1", "true", "yes", "on"), ("0", "false", "no", "off")


class Flag(NamedTuple):
    """Marks a field as a flag and a variable too. A field without it is set in the file alone."""

    metavar: str  # empty for a switch
    help: str  # `{default}` stands for the field's default


class Field(NamedTuple):
    """One setting: its type, its flag and variable, and its parser."""

    name: str
    type: Any
    flag: Flag | None
    parse: Callable[[Any, str], Any] | None

    @property
    def option(self) -> str:
        return "--" + self.name.replace("_", "-")

    @property
    def variable(self) -> str:
        return f"REHIT_{self.name.upper()}"

    @property
    def is_list(self) -> bool:
        return get_origin(self.type) is tuple and get_args(self.type)[0] is str


def fields_of(kind: type[msgspec.Struct]) -> Iterator[Field]:
    for name, hint in get_type_hints(kind, include_extras=True).items():
        base, *notes = get_args(hint) if get_origin(hint) is Annotated else (hint,)
        limits = [note for note in notes if isinstance(note, msgspec.Meta)]
        yield Field(
            name,
            Annotated[base, *limits] if limits else base,
            next((note for note in notes if isinstance(note, Flag)), None),
            next((note for note in notes if callable(note)), None),
        )


def build(
    kind: type[Settings],
    flags: Mapping[str, Any],
    environment: Mapping[str, str],
    table: Mapping[str, Any],
    file_name: str,
    others: Collection[str] = (),
) -> Settings:
    """`others` are keys in the file to ignore. Any other unknown key, or a bad value, is a ConfigError."""
    fields = {field.name: field for field in fields_of(kind)}
    values = {}
    for key, value in table.items():
        name = key.replace("-", "_").lower()
        if name in values:
            raise ConfigError(f"{file_name}: {key} is set twice")
        if name in fields:
            values[name] = _converted(fields[name], _underscored(value, name), f"{file_name}: {key}")
        elif name not in others:
            raise ConfigError(f"{file_name}: unknown key {key!r}{suggestion(name, [*fields, *others])}")
    for field in fields.values():
        if flags.get(field.name) is not None:
            values[field.name] = _converted(field, flags[field.name], field.option)
        elif field.flag and (text := environment.get(field.variable, "").strip()):
            listed = [item.strip() for item in text.split(",") if item.strip()]
            values[field.name] = _converted(field, listed if field.is_list else text, field.variable)
    return kind(**values)


def suggestion(word: str, known: Collection[str]) -> str:
    close = difflib.get_close_matches(word, known, n=1)
    return f"; did you mean {close[0]}?" if close else ""


def _converted(field: Field, value: Any, where: str) -> Any:
    if field.parse:
        return field.parse(value, where)
    if field.is_list and isinstance(value, str):
        value = [value]
    elif field.type is bool and isinstance(value, str) and value.lower() in _YES + _NO:
        value = value.lower() in _YES
    try:
        return msgspec.convert(value, field.type, strict=False)
    except msgspec.ValidationError as error:
        complaint = str(error).replace("`$", f"`{field.name}")
        complaint = complaint.replace("Object contains unknown field", "unknown key")
        if choices := [choice for choice in get_args(field.type) if isinstance(choice, str)]:
            complaint += f"; choose {', '.join(choices)}"
        raise ConfigError(f"{where}: {complaint}") from None


def _underscored(value: Any, name: str) -> Any:
    """`max-size` and `max_size` are one key in a table too, except where keys are users' own names."""
    if isinstance(value, list):
        return [_underscored(item, name) for item in value]
    if not isinstance(value, dict) or name in ("quotas", "shares", "tenant_max_error"):
        return value
    if name == "prices":
        return {model: _underscored(price, "price") for model, price in value.items()}
    return {key.replace("-", "_"): item for key, item in value.items()}
