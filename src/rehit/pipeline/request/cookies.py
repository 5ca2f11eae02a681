"""Tells the cookies that an upstream handed out for its own routing from those that say who is calling."""

from rehit.core.bounded import BoundedMap
from rehit.core.entry import Entry, Layer
from rehit.pipeline.exchange import Headers
from rehit.pipeline.request.context import Context, cookie_key
from rehit.pipeline.request.credentials import header_credentials
from rehit.stores.tiered.store import TieredStore

_KEPT_SECONDS = 7 * 86_400
_MAX_REMEMBERED = 16_384
_MAX_COOKIES_IN_REPLY = 16


class UpstreamCookies:
    """Records each cookie that the upstream sets in reply to a caller who brought none.

    Such a cookie says no more of the caller than the request that earned it, so it names no tenant when it
    comes back with the same credentials. The records are in the store, where every worker finds them.
    """

    def __init__(self, store: TieredStore) -> None:
        self._store = store
        self._is_recorded: BoundedMap[str, bool] = BoundedMap(_MAX_REMEMBERED)

    def known(self, context: Context) -> frozenset[str] | None:
        """The names of the request's cookies that the upstream set. None until `look_up` has been awaited."""
        verdicts = {name: self._is_recorded.get(key) for name, key in context.cookies.items()}
        return None if None in verdicts.values() else frozenset(filter(verdicts.get, verdicts))

    async def look_up(self, context: Context) -> None:
        keys = list(context.cookies.values())
        for key, entry in zip(keys, await self._store.aget_many(keys), strict=True):
            self._is_recorded[key] = entry is not None

    async def record(self, context: Context, reply_headers: Headers, now: float, may_store: bool) -> None:
        """Takes the headers of a successful reply. A caller with a cookie may be getting its successor."""
        cookies = [value for name, value in reply_headers if name == b"set-cookie"]
        if not cookies or context.cookies:
            return
        entries, scope = [], context.scope
        for cookie in cookies[:_MAX_COOKIES_IN_REPLY]:
            for name, value in header_credentials({"cookie": cookie.decode("latin-1").partition(";")[0]}):
                key, until = cookie_key(self._store.secret, context.account, name, value), now + _KEPT_SECONDS
                self._is_recorded[key] = True
                entries.append(
                    Entry(
                        key=key,
                        layer=Layer.ROUTE,
                        value=b"",
                        created_at=now,
                        fresh_until=until,
                        keep_until=until,
                        tenant=scope.tenant,
                        namespace=scope.namespace,
                        tags=scope.tags,
                    )
                )
        if entries and may_store:
            await self._store.aput_many(entries)
