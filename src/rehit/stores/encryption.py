"""Authenticated encryption at rest: AES-256-GCM, under the first of a list of keys."""

import base64
import logging
import os
import re
import threading
from typing import TYPE_CHECKING

from blake3 import blake3

from rehit.core.bounded import BoundedMap
from rehit.core.errors import ConfigError
from rehit.core.extras import needs_extra

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

logger = logging.getLogger("rehit")

_ID_BYTES = 8
_SALT_BYTES = 16
_NONCE_BYTES = 12
_SUBKEY_BYTES = _ID_BYTES + _SALT_BYTES
_MAX_SEALS = 1 << 30  # under one subkey; random nonces are safe for 2^32
_MAX_SUBKEYS = 4096
_KEY = re.compile(r"[A-Za-z0-9_+/-]{43}=?")


class Keyring:
    """Encrypts records with the first key, and decrypts them with any of the keys.

    Each thread encrypts under its own subkey, so a busy fleet never exhausts a key's nonces.
    A record's header holds the key's id, the subkey's salt and the nonce.
    """

    def __init__(self, text: str) -> None:
        with needs_extra("encryption", "Encryption at rest"):
            from cryptography.exceptions import InvalidTag
            from cryptography.hazmat.primitives.ciphers.aead import AESGCM
        self._cipher_class, self._invalid = AESGCM, InvalidTag
        keys = [_parse_key(part.strip()) for part in text.split(",")]
        self._keys = {_id_of(key): key for key in keys}
        self.ids = [key_id.hex() for key_id in self._keys]  # the first one encrypts
        self.lacks_a_key = False  # whether a record under an unknown key has been read
        self._ciphers: BoundedMap[bytes, AESGCM] = BoundedMap(_MAX_SUBKEYS)
        self._sealing = threading.local()

    def seal(self, plain: bytes, bound: bytes) -> tuple[bytes, bytes]:
        """The header and the ciphertext. `bound` is authenticated with it, and is not stored."""
        sealing = self._sealing
        if not getattr(sealing, "left", 0):
            sealing.subkey = next(iter(self._keys)) + os.urandom(_SALT_BYTES)
            sealing.left = _MAX_SEALS
        sealing.left -= 1
        nonce = os.urandom(_NONCE_BYTES)
        cipher = self._ciphers.get(sealing.subkey) or self._derive(sealing.subkey)
        return sealing.subkey + nonce, cipher.encrypt(nonce, plain, bound)

    def open(self, header: bytes, sealed: bytes, bound: bytes) -> bytes:
        """Raises ValueError if the key is not here, or anything was altered."""
        subkey = header[:_SUBKEY_BYTES]
        try:
            cipher = self._ciphers.get(subkey) or self._derive(subkey)
            return cipher.decrypt(header[_SUBKEY_BYTES:], sealed, bound)
        except self._invalid:
            raise ValueError("the record was altered") from None
        except KeyError:
            if not self.lacks_a_key:
                self.lacks_a_key = True
                logger.warning("Entries under a key that REHIT_ENCRYPTION_KEY lacks are passed over.")
            raise ValueError("not sealed with one of these keys") from None

    def id_in(self, header: bytes) -> str:
        return header[:_ID_BYTES].hex()

    def _derive(self, subkey: bytes) -> "AESGCM":
        key = blake3(subkey, key=self._keys[subkey[:_ID_BYTES]]).digest()
        cipher = self._ciphers[subkey] = self._cipher_class(key)
        return cipher


def _parse_key(text: str) -> bytes:
    if not _KEY.fullmatch(text):
        raise ConfigError(
            "REHIT_ENCRYPTION_KEY must be 32 bytes in URL-safe base64 (or several, with commas between). "
            "Make one with: openssl rand -base64 32 | tr '+/' '-_'"
        )
    return base64.urlsafe_b64decode(text.rstrip("=") + "=")


def _id_of(key: bytes) -> bytes:
    return blake3(key, derive_key_context="rehit 1 encryption key id").digest(_ID_BYTES)
