"""Which secret and which encryption keys a store belongs to."""

import logging
import os
import secrets
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from blake3 import blake3

from rehit.core.errors import ConfigError, StoreError
from rehit.core.keys import fingerprint
from rehit.stores.encryption import Keyring

logger = logging.getLogger("rehit")

_KEY = "key:"


class WrongSecretError(ConfigError):
    """The store was made with another secret."""


def secret_from(text: str) -> bytes:
    return blake3(text.encode("utf-8", "surrogateescape"), derive_key_context="rehit 1 secret").digest()


def secret_fingerprint(secret: bytes) -> str:
    """The fingerprint that a store or an export holds in place of the secret."""
    return fingerprint(secret, "secret")


def private_token(path: Path, token: str | None = None) -> str:
    """Read a token from an owner-only file, creating it if needed. If processes race, the first wins.

    Raises OSError.
    """
    if not path.exists() or not path.stat().st_size:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}-")
        try:
            with open(descriptor, "w", encoding="utf-8") as file:
                file.write((token or secrets.token_urlsafe(32)) + "\n")
                file.flush()
                os.fsync(descriptor)
            try:
                os.link(draft, path)
            except OSError:  # another process won, or this file system has no hard links
                if not path.exists() or not path.stat().st_size:
                    os.replace(draft, path)
        finally:
            Path(draft).unlink(missing_ok=True)
    return path.read_bytes().decode("utf-8-sig", "replace").strip()


def marks_to_add(
    marks: Mapping[str, str], secret: bytes, keyring: Keyring | None, name: str, formats: Sequence[str]
) -> dict[str, str]:
    """Check a store's marks (format, secret and key ids), and return the ones that it still lacks.

    `formats` are the versions that can be read. A new store gets the last.
    """
    if marks.get("format", formats[-1]) not in formats:
        raise StoreError(f"{name} has format {marks['format']}, which this version of rehit does not read")
    own = {"format": formats[-1], "secret": secret_fingerprint(secret)}
    if marks.get("secret", own["secret"]) != own["secret"]:
        raise WrongSecretError(
            f"{name} was made with another secret. Set REHIT_SECRET to that one, or use another store"
        )
    known = {mark.removeprefix(_KEY) for mark in marks if mark.startswith(_KEY)}
    if known and keyring is None:
        raise ConfigError(f"{name} is encrypted. Set REHIT_ENCRYPTION_KEY to its key")
    if keyring:
        if known and known.isdisjoint(keyring.ids):
            raise ConfigError(
                f"REHIT_ENCRYPTION_KEY is the wrong key for {name}, which is left as it is. "
                "To change keys, give both: REHIT_ENCRYPTION_KEY=NEW,OLD"
            )
        if marks and not known:
            logger.warning("Encryption is now on for %s. Run `rehit rekey` to encrypt what it holds.", name)
        own[_KEY + keyring.ids[0]] = ""
    return {mark: value for mark, value in own.items() if mark not in marks}


def retired_marks(marks: Mapping[str, str], keyring: Keyring) -> list[str]:
    """The marks of the keyring's older keys."""
    return [_KEY + key_id for key_id in keyring.ids[1:] if _KEY + key_id in marks]
