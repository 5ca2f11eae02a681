"""What the stores that keep encoded records have in common."""

import time
from abc import abstractmethod
from collections.abc import Callable, Sequence
from itertools import islice

import msgspec

from rehit.core.counters import Counters
from rehit.core.entry import Entry, Selector
from rehit.core.errors import ConfigError
from rehit.stores.base import Store
from rehit.stores.changes.tombstones import with_tags
from rehit.stores.documents import Documents
from rehit.stores.history.history import History
from rehit.stores.records import RecordCodec

_REKEY_ENTRIES = 64


class PersistentStore(Store):
    codec: RecordCodec
    documents: Documents

    @abstractmethod
    def rewrite(
        self, keys: Sequence[str], change: Callable[[Entry], Entry | None], at: float | None = None
    ) -> int:
        """Replace each entry with the result of `change`, unless that is None. Returns how many changed.

        This is atomic against puts and purges. A new entry that a purge after `at` matches is erased.
        """

    @abstractmethod
    def retire_old_keys(self) -> None:
        """Stop accepting the keyring's older keys, and clear away what was written under them."""

    def has_no_news(self, cursor: str) -> bool:
        """Whether the feed is known to end at the cursor, without asking the server again."""
        return False

    def release(self, name: str, holder: str) -> None:
        self.release_many([(name, holder)])

    def add_tags(self, keys: Sequence[str], tags: Sequence[str], at: float | None = None) -> None:
        self.rewrite(keys, lambda entry: None if (tagged := with_tags(entry, tags)) is entry else tagged, at)

    def set_pinned(self, key: str, pinned: bool) -> bool:
        return self.rewrite([key], lambda entry: msgspec.structs.replace(entry, pinned=pinned)) > 0

    def rekey(self) -> int:
        """Encrypt under the first key every entry that is plain or under another. Returns how many.

        A change of key drops plain entries: the store was encrypted already, so they could be forgeries.
        """
        if self.codec.keyring is None:
            raise ConfigError("Set REHIT_ENCRYPTION_KEY to the new key, or to NEW,OLD")
        current, *older = self.codec.keyring.ids
        count = 0
        self.codec.trusts_plain = True
        try:
            stale = ((entry.key, entry.cipher) for entry in self.scan(Selector()) if entry.cipher != current)
            while ciphers := dict(islice(stale, _REKEY_ENTRIES)):
                count += self.rewrite(
                    list(ciphers), lambda entry: entry if entry.cipher or not older else None
                )
                if older and (plain := [key for key, cipher in ciphers.items() if not cipher]):
                    self.delete(plain)
        finally:
            self.codec.trusts_plain = False
        if self.codec.keyring.lacks_a_key:
            raise ConfigError(
                "Some entries are under a key that was not given, and are left as they are. Run this again "
                "with REHIT_ENCRYPTION_KEY=NEW,OLD or, if that key is lost, once they are purged or expired"
            )
        History(Counters(), self.documents, self.codec, time.time).reseal()
        self.retire_old_keys()
        return count
