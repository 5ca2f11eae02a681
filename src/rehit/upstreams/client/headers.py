"""Which headers a proxy passes on."""

from rehit.pipeline.exchange import Headers

HOP_BY_HOP = frozenset(
    b"connection keep-alive proxy-authenticate proxy-authorization proxy-connection te trailer "
    b"transfer-encoding upgrade".split()
)


def end_to_end(headers: Headers, dropped: frozenset[bytes] = HOP_BY_HOP) -> Headers:
    """The headers less `dropped`, and less those that a Connection header names."""
    for name, value in headers:
        if name == b"connection" and value != b"keep-alive":
            dropped |= {token.strip() for token in value.lower().split(b",")}
    return [header for header in headers if header[0] not in dropped]
