"""A function's identity at each call: its code and all that it captures, without its own side effects."""

import asyncio
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

from rehit.core.errors import ConfigError
from rehit.library import reads
from rehit.library.fingerprint import origins
from rehit.library.fingerprint.effects import Effects
from rehit.library.fingerprint.functions import CodeWalk, value_digest
from rehit.library.fingerprint.graph import Node, Rules, Subject
from rehit.library.fingerprint.sdk_adapter import describe_client
from rehit.library.fingerprint.usage import CALLED, WHOLE, Usage
from rehit.library.fingerprint.values import Describe, UnstableValueError
from rehit.library.notices import warn

VERSIONED = Rules(code=False, unhashable=False)

_MAX_REMEMBERED_READS = 256

_running: ContextVar[tuple["Tracker", ...]] = ContextVar("running", default=())
_lock = threading.RLock()  # held to record side effects, and never while the program's code runs
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class Snapshot(NamedTuple):
    holds: Callable[[], bool]  # whether the snapshot is still true
    digest: str
    unstable: list[str]
    words: set[str]
    usages: list[Usage]
    kept: dict[Any, Any]
    effects: Effects


class Tracker:
    """Keeps the hash of whatever `root` walks up to date. It is hashed again only when something changes."""

    def __init__(
        self,
        name: str,
        root: Callable[[CodeWalk], Node],
        rules: Rules,
        home: str,
        describe: Describe | None = None,
        usages: Sequence[Usage] = (),
    ) -> None:
        self.name, self.rules, self.home = name, rules, home
        self.runs: list[Run] = []
        self.keeps_results = False
        self.earlier_reads: set[str] = set()
        self._root, self._usages = root, usages
        self._describe = describe_client if describe is None else _either(describe, describe_client)
        self._snapshot: Snapshot | None = None

    def current(self) -> Snapshot:
        snapshot = self._snapshot
        if snapshot is not None and snapshot.holds():
            return snapshot
        for outer in _running.get():  # what they have changed so far must be on record first
            if outer is not self:
                outer._update()
        return self._update()

    def _update(self, may_import: bool = True) -> Snapshot:
        while (old := self._snapshot) is None or not old.holds():
            walk = CodeWalk(self.rules, self.home, self._describe, old.kept if old else None)
            walk.may_import = may_import
            with reads.unrecorded():
                root = Node(b"", {"": self._root(walk)}, self.rules)
            with _lock:
                if self._snapshot is not old:
                    continue
                effects = Effects(self.name, root, [*self._usages, *walk.usages])
                if old and (runs := self.runs.copy()):
                    effects.record_since(old.effects, all(run.is_alone for run in runs) and _is_alone())
                digest = self._digest_of(effects.digest(), walk.words)
                unstable = root.complaints(effects.stand_ins)
                new = Snapshot(
                    walk.watch.holds, digest, unstable, walk.words, walk.usages, walk.kept, effects
                )
                self.keeps_results |= walk.keeps_results or effects.fills_a_cache
                self._snapshot = new
            self._report(unstable)
            return new
        return old

    def _digest_of(self, captured: bytes, words: set[str]) -> str:
        return captured.hex()

    def _report(self, unstable: list[str]) -> None:
        pass


class FunctionIdentity(Tracker):
    """Identifies a function, or any object, in keys. Ask for `digest` at each call, and compute in a `Run`.

    A `version` stands for the code and for what cannot be hashed; plain captured values still count.
    Without one, what cannot be hashed equals only itself, and a warning names `option` as the way out.
    `also` is another function that counts, and `rules` replaces what a version stands for. The package
    `home` is read as the program's own code even if it is installed.
    """

    def __init__(
        self,
        function: Any,
        version: object = None,
        *,
        also: Any = None,
        option: str = "version",
        describe: Describe | None = None,
        warns: bool = True,
        rules: Rules | None = None,
        counts_defaults: bool = True,
        home: str = "",
    ) -> None:
        rules = rules or (Rules() if version is None else VERSIONED)
        try:
            outline = origins.outline(function) if rules.names else None
            self._label = value_digest((outline, version))
        except UnstableValueError as error:
            raise ConfigError(f"{option} must be plain data, such as text, but it holds {error}") from None
        self.subject = Subject(function, None if version is None else self._label, rules)

        def root(walk: CodeWalk) -> Node:
            walk.without_defaults = None if counts_defaults or rules.code else function
            parts = {"the function": walk.node(function, CALLED if callable(function) else WHOLE)}
            if also is not None and rules.code:
                parts["validate"] = walk.node(also)
            return Node(b"", parts, rules)

        super().__init__(origins.qualified_name(function), root, rules, home, describe)
        self._option, self._warns = option, warns
        self._reported: set[str] = set()
        # An early look, for the warning. An import now could meet a module that is half loaded.
        self._update(may_import=False)

    @property
    def unstable(self) -> list[str]:
        """What the function captures that has no stable hash."""
        return self.current().unstable

    def digest(self) -> str:
        return self.current().digest

    def start(self) -> "Run":
        return Run([(self, self.digest())])

    def _digest_of(self, captured: bytes, words: set[str]) -> str:
        # A version and nothing else gives the key of release 0.1.0, which did not note what was read.
        is_bare = not captured and words.isdisjoint(("open", "getenv", "environ", "read_text", "read_bytes"))
        return self._label if is_bare else value_digest((self._label, captured))

    def _report(self, unstable: list[str]) -> None:
        if self._warns and not self._reported.issuperset(unstable):
            self._reported.update(unstable)
            warn(
                f"{self.name} captures what has no stable hash: {', '.join(unstable[:3])}. Its results are "
                "reused only with the same object, until this process ends. To keep them, pass "
                f'{self._option}="…" and change that whenever the results would.'
            )


class Run:
    """One computation. Enter it whenever the function's code runs, and `finish` it before storing a result.

    `seen` holds each tracker with the digest that the key has. `texts` may name files that are read.
    """

    def __init__(self, seen: Sequence[tuple[Tracker, str]], texts: Iterable[str] = ()) -> None:
        self.digest = seen[0][1]
        self.is_alone = False
        self._seen = seen
        self._trackers = tuple(tracker for tracker, _ in seen)
        given = set(texts)
        words = given.union(*(tracker.current().words for tracker in self._trackers))
        self._recorder = reads.Recorder(words, partial(origins.is_own, home=self._trackers[0].home), given)
        self._is_sound = True

    def __enter__(self) -> None:
        for tracker, digest in self._seen:
            self._is_sound &= tracker.current().digest == digest
        self.is_alone = _is_alone()
        for tracker in self._trackers:
            tracker.runs.append(self)
        self._outer = _running.get()
        _running.set(tuple(dict.fromkeys((*self._outer, *self._trackers))))
        self._recorder.start()

    def __exit__(self, *_: object) -> None:
        self._recorder.stop()
        _running.set(self._outer)
        try:
            for tracker, digest in self._seen:
                self._is_sound &= tracker.current().digest == digest
        finally:
            for tracker in self._trackers:
                tracker.runs.remove(self)

    def finish(self) -> reads.Reads | None:
        """What the function read; or None if an input changed meanwhile, so that no key fits the result."""
        # A file that the program keeps in memory is read by the first call only, and matters to all.
        keepers = [tracker for tracker in self._trackers if tracker.keeps_results]
        found = self._recorder.finish(set().union(*(tracker.earlier_reads for tracker in keepers)))
        for tracker in keepers:
            if found and len(tracker.earlier_reads) < _MAX_REMEMBERED_READS:
                tracker.earlier_reads |= set(found.names)
        return found if self._is_sound else None


def _is_alone() -> bool:
    """Whether no other thread or task of the program could change a value."""
    if (
        sum(
            not thread.name.startswith("rehit-") or "batch" in thread.name for thread in threading.enumerate()
        )
        > 1
    ):
        return False
    try:
        return len(asyncio.all_tasks()) <= 1
    except RuntimeError:  # no event loop is running
        return True


def _either(first: Describe, second: Describe) -> Describe:
    return lambda value: second(value) if (described := first(value)) is None else described
