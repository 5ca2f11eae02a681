"""A purge of a tiered store: its queued writes, its history, the store behind it, and its memory tier."""

import msgspec

from rehit.core.entry import Selector
from rehit.core.errors import InputError, StoreError
from rehit.stores.base import Purged, Store
from rehit.stores.history.history import History
from rehit.stores.tiered.mirror import Mirror
from rehit.stores.tiered.writer import BUSY_RETRY_SECONDS, Writer, retry_busy

_RETRY_SECONDS = 20.0


def purge_everywhere(
    purge: Purged, backing: Store, history: History, writer: Writer, mirror: Mirror
) -> dict[str, int]:
    """The memory tier is purged even if the store fails."""
    try:
        msgspec.msgpack.encode(purge.selector)
    except UnicodeEncodeError:
        raise InputError("a purge filter must be valid Unicode text") from None
    # Queued entries are written first, to be counted. A full store may refuse them and still purge.
    is_written = writer.try_write(BUSY_RETRY_SECONDS)
    is_followed = False
    try:
        counts = _purge_stored(purge.selector, backing, history)
        is_followed = mirror.follow()
        if not is_written:
            writer.try_write()  # the purge may match tags that are still queued
    finally:
        if not is_followed:
            mirror.apply([purge])
    return counts


def _purge_stored(selector: Selector, backing: Store, history: History) -> dict[str, int]:
    """The history goes first, so that the store's purge clears the traces of its labels too."""

    def purge() -> dict[str, int]:
        return retry_busy(lambda: backing.purge(selector), _RETRY_SECONDS)

    try:
        retry_busy(lambda: history.erase(selector))
    except StoreError:  # a full store has room once the entries are gone
        counts = purge()
        retry_busy(lambda: history.erase(selector))
        purge()
        return counts
    return purge()
