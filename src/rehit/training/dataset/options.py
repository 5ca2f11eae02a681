"""The settings of a build."""

from collections.abc import Callable
from typing import Any

import msgspec

from rehit.core.errors import ConfigError
from rehit.core.units import parse_size
from rehit.library.checks import checked_count

FORMATS = ("auto", "rows", "lines", "paragraphs", "whole")


class BuildOptions(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    field: str | None = None  # `text`, or `messages` under `chat`
    format: str = "auto"
    encoding: str | None = None
    chat: bool = False
    chat_template: str | None = None  # Jinja source, in place of the tokenizer's own
    eos: bool = True
    map: Callable[[dict[str, Any]], Any] | None = None
    map_version: str | None = None
    skip_bad: bool = False
    workers: int | None = None
    ray: str | None = None
    download_dir: str | None = None
    max_download_size: str | int = "20GB"
    trust_mtime: bool = False

    def __post_init__(self) -> None:
        if self.format not in FORMATS:
            raise ConfigError(f"format must be one of {', '.join(FORMATS)}, not {self.format!r}")
        if self.workers is not None:
            checked_count("workers", self.workers)
        if self.map is not None and not callable(self.map):
            raise ConfigError(f"map must be a function of a row, not {self.map!r}")
        if not isinstance(self.chat_template, str | None):
            raise ConfigError(f"chat_template is the template's source, not {self.chat_template!r}")
        if self.chat_template is not None and not self.chat_template.strip():
            raise ConfigError("The chat template is empty")
        if self.map_version is not None and self.map is None:
            raise ConfigError("map_version names the version of a map function, but there is none")
        parse_size(self.max_download_size, "max_download_size")

    @property
    def field_name(self) -> str:
        return self.field or ("messages" if self.chat else "text")
