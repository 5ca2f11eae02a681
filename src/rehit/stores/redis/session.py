"""What a process must agree on with a Redis store before it uses it: marks, time, purges and the feed."""

import re
import time
from collections.abc import Callable, Sequence
from time import monotonic

from rehit.core.errors import ConfigError, StoreError
from rehit.stores.base import Change, Lost, Purged
from rehit.stores.changes.feed import FEED_SECONDS, FeedCodec
from rehit.stores.changes.tombstones import REMEMBER_SECONDS
from rehit.stores.encryption import Keyring
from rehit.stores.identity import marks_to_add
from rehit.stores.redis import scripts
from rehit.stores.redis.layout import FORMATS, HOME, SHARDS
from rehit.stores.redis.shards import Shards
from rehit.stores.redis.tombstones import LabelTombstones

_FEED_PAGE = 200
_CLOCK_SECONDS = 60.0
_OLDEST_REDIS = (6, 2)  # for ZADD GT and XTRIM MINID


class Session:
    """Connects a process to a Redis store, and exchanges tombstones and changes with it.

    Stored times use the server's clock, so hosts whose clocks differ agree on what came before a purge.
    """

    def __init__(
        self, shards: Shards, name: str, secret: bytes, keyring: Keyring | None, clock: Callable[[], float]
    ) -> None:
        self.tombstones = LabelTombstones()
        self.skew = 0.0  # the server's time less this host's
        self.is_joined = False
        self.has_undone_purges = False  # the server was rolled back to before a purge
        self._compared_at = (0.0, 0.0)  # by the wall clock and the monotonic one
        self._shards, self._nodes, self._home = shards, shards.nodes, shards.layout.bases[HOME]
        self._name, self._secret, self._keyring, self._clock = name, secret, keyring, clock
        self._feed = FeedCodec(secret)

    def now(self) -> float:
        return self._clock() + self.skew

    def join(self) -> None:
        """Sync with the server. Runs at the start, and if it may have been emptied or rolled back."""
        self.is_joined = False
        self._nodes.restore_failed()
        self._check_version()
        for _ in range(2):  # the second round sees who won, if two new processes raced
            missing = marks_to_add(self.read_marks(), self._secret, self._keyring, self._name, FORMATS)
            if not missing:
                break
            self._nodes.run([(HOME, ("HSETNX", self._home + "marks", *mark)) for mark in missing.items()])
        self.set_clock()
        self._exchange_purges()
        self.is_joined = True

    def read_marks(self) -> dict[str, str]:
        (fields,) = self._nodes.run([(HOME, ("HGETALL", self._home + "marks"))], long_timeout=False)
        texts = [field.decode("utf-8", "replace") for field in fields]
        return dict(zip(texts[::2], texts[1::2], strict=True))

    def drop_marks(self, marks: Sequence[str]) -> None:
        self._nodes.run([(HOME, ("HDEL", self._home + "marks", mark)) for mark in marks])

    def keep_time(self) -> None:
        """Compare clocks again once a minute, and at once if this host's has been set."""
        wall, steady = time.time() - self._compared_at[0], monotonic() - self._compared_at[1]
        if steady > _CLOCK_SECONDS or abs(wall - steady) > 0.01:
            self.set_clock()

    def set_clock(self) -> None:
        before, _ = self._compared_at = time.time(), monotonic()
        ((seconds, microseconds),) = self._nodes.run([(HOME, ("TIME",))], long_timeout=False)
        server = int(seconds) + int(microseconds) / 1e6
        # The true skew lies in this interval. An estimate inside it is not disturbed by a slow round trip.
        self.skew = min(max(self.skew, server - time.time()), server - before + 1e-6)

    def add_tombstones(self, purges: Sequence[tuple[str, float]]) -> None:
        """Tell every shard of purges, each given by its terms and its time."""
        for terms, at in purges:
            self.tombstones.add(terms, at)
        pairs = [part for terms, at in purges for part in (at, f"={terms}")]
        horizon = self.now() - REMEMBER_SECONDS
        self._nodes.run(
            [self._shards.script(scripts.ADD_TOMBSTONES, s, horizon, *pairs, name="purges") for s in SHARDS]
        )

    def publish(self, changes: Sequence[Change]) -> str:
        batch = self._feed.encode(changes)
        command = self._shards.script(scripts.PUBLISH, HOME, batch, int(FEED_SECONDS * 1000), name="feed")
        return str(self._nodes.run([command])[0].decode())

    def changes(self, cursor: str | None) -> tuple[str, list[Change]]:
        if self._nodes.owners[HOME].fault:
            self._nodes.restore_failed()
        changes: list[Change] = []
        while cursor is not None:
            command = ("XRANGE", self._home + "feed", cursor, "+", "COUNT", _FEED_PAGE)
            (rows,) = self._nodes.run([(HOME, command)], long_timeout=False)
            # The cursor's own row is gone if the feed was trimmed past it, flushed or rolled back.
            if not rows or rows[0][0].decode() != cursor:
                break
            changes += (
                self._learn(change) for _, (_, batch) in rows[1:] for change in self._feed.decode(batch)
            )
            cursor = rows[-1][0].decode()
            if len(rows) < _FEED_PAGE:
                if not self.is_joined:
                    self.join()
                return cursor, changes
        latest = self._nodes.run([(HOME, ("XREVRANGE", self._home + "feed", "+", "-", "COUNT", 1))], False)[0]
        self.join()  # after the new cursor is read, so that no purge falls between the two
        new_cursor = latest[0][0].decode() if latest else self.publish([])
        return new_cursor, [] if cursor is None else [*changes, Lost()]

    def has_no_news(self, cursor: str) -> bool:
        command = ("XREAD", "COUNT", 1, "BLOCK", 0, "STREAMS", self._home + "feed", cursor)
        return self.is_joined and self._nodes.owners[HOME].is_still_blocked(command)

    def _check_version(self) -> None:
        (info,) = self._nodes.attempt([(HOME, ("INFO", "server"))])  # an ACL may forbid it
        found = isinstance(info, bytes) and re.search(
            r"redis_version:(\d+)\.(\d+)\S*", info.decode("latin-1")
        )
        if found and (int(found[1]), int(found[2])) < _OLDEST_REDIS:
            version = found[0].partition(":")[2]
            raise ConfigError(
                f"{self._name} is on Redis {version}. rehit needs Redis 6.2 or later, or Valkey"
            )

    def _learn(self, change: Change) -> Change:
        if not isinstance(change, Purged):
            return change
        self.tombstones.add(self._shards.layout.terms_of(change.selector), change.at)
        return Purged(change.selector, change.at - self.skew)

    def _exchange_purges(self) -> None:
        bases = self._shards.layout.bases
        commands = [
            (s, ("ZRANGE", bases[s] + "purges", 0, -1, "WITHSCORES")) for s in self._nodes.one_shard_each()
        ]
        replies = [
            reply for reply in self._nodes.attempt(commands, True) if not isinstance(reply, StoreError)
        ]
        lists = [
            {terms[1:].decode(): float(at) for terms, at in zip(reply[::2], reply[1::2], strict=True)}
            for reply in replies
        ]
        for purges in lists:
            for terms, at in purges.items():
                self.tombstones.add(terms, at)
        self.tombstones.forget_old(self.now())
        known = list(self.tombstones.times.items())
        lost = [(terms, at) for terms, at in known if any(purges.get(terms, 0) < at for purges in lists)]
        if lost and not self._nodes.fault:
            self.add_tombstones(lost)
            self.has_undone_purges = True
