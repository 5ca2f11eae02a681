"""Validates `match=`, and loads the index that it needs."""

from typing import TYPE_CHECKING

from rehit.core.errors import ConfigError
from rehit.core.extras import needs_extra
from rehit.library.section import Section

if TYPE_CHECKING:
    from rehit.library.approximate.lookalikes import LookAlikes

FUNCTION_MATCHES = ("exact", "image", "audio")
EMBEDDER_MATCHES = ("exact", "sentences", "near-duplicate", "image", "audio")


def open_lookalikes(section: Section, match: str, choices: tuple[str, ...]) -> "LookAlikes | None":
    if match not in choices:
        raise ConfigError(f"match must be one of {', '.join(choices)}, not {match!r}")
    if match in ("exact", "sentences"):
        return None
    with needs_extra("media", f"match={match!r}"):
        from rehit.library.approximate.lookalikes import LookAlikes

    return LookAlikes(match, section)
