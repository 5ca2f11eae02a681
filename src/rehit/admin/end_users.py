"""Lets an erasure by end user reach the entries of release 0.1.0, which name the user only in the request."""

from collections import defaultdict
from functools import partial
from typing import Any

import msgspec

from rehit.core.entry import USER_TAG, Entry, Selector
from rehit.pipeline.request.credentials import user_tag
from rehit.stores.documents import END_USERS_TAGGED
from rehit.stores.tiered.store import TieredStore
from rehit.stores.tiered.writer import retry_busy

_BATCH = 1000


class _Request(msgspec.Struct):
    user: Any = None
    safety_identifier: Any = None
    metadata: Any = None


def missing_user_tags(secret: bytes, entry: Entry) -> tuple[str, ...]:
    """The tags of the end users that the entry's request names, if the entry has none."""
    if not entry.request or any(tag.startswith(USER_TAG) for tag in entry.tags):
        return ()
    try:
        request = msgspec.json.decode(entry.request, type=_Request)
    except (ValueError, RecursionError):
        return ()
    metadata = request.metadata if isinstance(request.metadata, dict) else {}
    users = (request.user, request.safety_identifier, metadata.get("user_id"))
    return tuple({user_tag(secret, str(user)) for user in users if user and isinstance(user, str | int)})


def tag_older_entries(store: TieredStore) -> None:
    """Tag every entry that lacks its end user's tag. A store is scanned once; an import tags what it adds."""
    if store.documents.read([END_USERS_TAGGED])[0]:
        return
    keys: defaultdict[tuple[str, ...], list[str]] = defaultdict(list)
    for entry in store.scan(Selector()):
        if tags := missing_user_tags(store.secret, entry):
            keys[tags].append(entry.key)
    for tags, tagged in keys.items():
        for start in range(0, len(tagged), _BATCH):
            retry_busy(partial(store.backing.add_tags, tagged[start : start + _BATCH], tags))
    retry_busy(lambda: store.documents.update(END_USERS_TAGGED, lambda _: b"done"))
