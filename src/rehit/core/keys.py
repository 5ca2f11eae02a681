"""The one key derivation. Changing what it yields for any input needs a new KEY_VERSION."""

from blake3 import blake3

KEY_VERSION = 1
KEY_BYTES = 20

_DOMAIN = b"rehit key %d" % KEY_VERSION


def derive_key(layer: str, tenant: str, namespace: str, *parts: bytes | str) -> str:
    """A store key. Each part is length-prefixed, so that no two lists of parts run together."""
    return blake3(_framed(_DOMAIN, layer, tenant, namespace, *parts)).hexdigest(KEY_BYTES)


def fingerprint(secret: bytes, purpose: str, *parts: bytes | str) -> str:
    """A keyed hash of a confidential value, which cannot be guessed without the 32-byte secret."""
    return blake3(_framed(_DOMAIN, purpose, *parts), key=secret).hexdigest(16)


def _framed(*parts: bytes | str) -> bytes:
    pieces: list[bytes] = []
    for part in parts:
        data = part.encode("utf-8", "surrogatepass") if isinstance(part, str) else part
        pieces += (len(data).to_bytes(8, "little"), data)
    return b"".join(pieces)
