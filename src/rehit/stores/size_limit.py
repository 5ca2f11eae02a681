"""The size limit of a shared store. It lives in the store, so that no program evicts on another's behalf."""

import math
import os
import time
from collections.abc import Callable
from contextlib import suppress

import msgspec

from rehit.core.errors import StoreError
from rehit.stores.documents import Documents
from rehit.stores.options import DEFAULT_MAX_BYTES, StoreOptions

_NAME = "size-limit.1"
_RENEW_SECONDS = 30.0
_CLAIM_SECONDS = 90.0  # a claim outlives a killed process by this long, as does yielding to a larger one


class _Document(msgspec.Struct):
    max_bytes: int | None = None  # for the processes that state no limit
    claims: dict[str, tuple[int, float]] = {}  # by running process: its stated limit, and when that lapses


class SizeLimit:
    """Agrees on a limit with the other processes.

    A process that states no limit takes the store's. One that does claims it while it runs, and the largest
    claim holds. A smaller limit becomes the store's only once its process has written an entry.
    """

    def __init__(self, documents: Documents, options: StoreOptions, held_bytes: Callable[[], int]) -> None:
        self.max_bytes = options.max_bytes
        self._documents, self._options, self._held_bytes = documents, options, held_bytes
        self._token = os.urandom(8).hex()
        self._larger = (0, 0.0)  # a larger claim seen lately, which covers a restart of its process
        self._has_written = False
        self._renew_at = 0.0

    def note_write(self) -> None:
        if not self._has_written:
            self._has_written, self._renew_at = True, 0.0

    def confirm(self) -> int:
        """The limit as it stands now. Ask before evicting, since another process may have raised it."""
        self._settle(_decode(self._documents.read([_NAME])[0]))
        return self.max_bytes

    def renew(self) -> None:
        """Renew this process's claim, if that is due. Never raises: the next call tries again."""
        if time.monotonic() < self._renew_at:
            return
        with suppress(StoreError):
            document = _decode(self._documents.read([_NAME])[0])
            self._settle(document)
            if document.max_bytes is None or not self._options.uses_stored_limit:
                self._documents.update(_NAME, lambda data: self._edited(data, is_running=True))
            self._renew_at = time.monotonic() + _RENEW_SECONDS

    def withdraw(self) -> None:
        if not self._options.uses_stored_limit:
            with suppress(StoreError):
                self._documents.update(_NAME, lambda data: data and self._edited(data, is_running=False))

    @property
    def _holder(self) -> str:
        return f"{self._token}-{os.getpid()}"  # a forked child must not withdraw its parent's claim

    def _settle(self, document: _Document) -> None:
        now, own = self._options.clock(), self._options.max_bytes
        claimed = max((size for size, until in document.claims.values() if until > now), default=0)
        if not self._options.uses_stored_limit:
            if claimed > own:
                self._larger = (claimed, now + _CLAIM_SECONDS)
            self.max_bytes = self._larger[0] if now < self._larger[1] else own
        elif document.max_bytes is not None:
            self.max_bytes = max(document.max_bytes, claimed)
        else:  # release 0.1.0 kept no limit, so all that its store holds must fit
            self.max_bytes = max(own, math.ceil(self._held_bytes() / DEFAULT_MAX_BYTES) * DEFAULT_MAX_BYTES)

    def _edited(self, data: bytes | None, is_running: bool) -> bytes:
        document, now = _decode(data), self._options.clock()
        document.claims = {
            holder: claim
            for holder, claim in document.claims.items()
            if claim[1] > now and holder != self._holder
        }
        self._settle(document)
        is_stated = not self._options.uses_stored_limit
        if is_stated and is_running:
            document.claims[self._holder] = (self._options.max_bytes, now + _CLAIM_SECONDS)
        if self._has_written or not is_stated or self.max_bytes > (document.max_bytes or DEFAULT_MAX_BYTES):
            document.max_bytes = self.max_bytes
        return msgspec.json.encode(document)


def _decode(data: bytes | None) -> _Document:
    try:
        return msgspec.json.decode(data or b"{}", type=_Document)
    except msgspec.DecodeError:
        return _Document()
