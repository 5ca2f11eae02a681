"""The `Cache-Status` header (RFC 9211)."""

from rehit.core.reasons import Reason
from rehit.pipeline.exchange import Headers, header_value

NAME = b"cache-status"

_FORWARD_WORDS = {Reason.NO_CACHE: "request", Reason.TOO_OLD: "request", Reason.PARTIAL: "partial"}


def forward_word(reason: Reason) -> str:
    """The standard's word for why a request went upstream."""
    return _FORWARD_WORDS.get(reason, "miss")


def hit(key: str, detail: str) -> bytes:
    return f'rehit; hit; key="{key}"; detail={detail}'.encode()


def forwarded(
    why: str, detail: str, key: str = "", *, stored: bool = False, collapsed: bool = False
) -> bytes:
    member = f"rehit; fwd={why}"
    if collapsed:
        member += "; collapsed"
    elif stored:
        member += "; stored"
    if key:
        member += f'; key="{key}"'
    return f"{member}; detail={detail}".encode()


def parameters(headers: Headers) -> dict[str, str]:
    """The parameters of the last member, if it is ours. A flag such as `hit` has an empty value."""
    _, is_ours, member = header_value(headers, NAME).rpartition("rehit; ")
    pairs = (parameter.partition("=") for parameter in member.split("; ") if is_ours)
    return {name: value.strip('"') for name, _, value in pairs}


def added_to(headers: Headers, member: bytes) -> Headers:
    """The headers with one Cache-Status, in which our member follows those of caches behind us."""
    earlier = [value for name, value in headers if name == NAME]
    others = [header for header in headers if header[0] != NAME] if earlier else headers
    return [*others, (NAME, b", ".join((*earlier, member)))]
