"""Cuts a stream of documents into shards, and tokenises those that the folder does not hold yet."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import cached_property, partial

import msgspec
from blake3 import blake3

from rehit.core.errors import InputError
from rehit.training.dataset.encoding import Document
from rehit.training.dataset.folder import Folder, key_of, write_atomically
from rehit.training.dataset.shards import ShardInfo, Tokenised, check_shard, pack_shard
from rehit.training.dataset.workers import Workers

SHARD_CHARS = 8_000_000
_CHARS_A_DOCUMENT = 50  # so that many short documents also fill a shard, and memory stays bounded


@dataclass
class ShardWriter:
    """Tokenises and writes shards in order, while later files are already being read."""

    _folder: Folder
    _recipe: str
    _start_workers: Callable[[], AbstractContextManager[Workers]]
    _stack: ExitStack

    def __post_init__(self) -> None:
        self._queue: deque[Callable[[], None]] = deque()
        self._started: set[str] = set()
        self.ready: dict[str, ShardInfo] = {}
        self.built: set[str] = set()
        self.damaged: set[str] = set()

    @cached_property
    def _workers(self) -> Workers:
        return self._stack.enter_context(self._start_workers())

    def holds(self, name: str) -> bool:
        if name not in self.ready and name not in self._started:
            path = self._folder.shard(name)
            if info := check_shard(path):
                self.ready[name] = info
            elif path.exists():
                self.damaged.add(name)
        return name in self.ready or name in self._started

    def add(self, documents: Iterable[Document], file: str) -> list[str]:
        """The names of the documents' shards. They are in `ready` by the time that `then` calls back."""
        names = []
        for group in _groups(documents, SHARD_CHARS):
            content = blake3()
            for document in group:
                content.update(msgspec.msgpack.encode(document))
            names.append(key_of(self._recipe, content.digest()))
            if not self.holds(names[-1]):
                self._tokenise(names[-1], group, file)
        return names

    def then(self, callback: Callable[[], None]) -> None:
        self._queue.append(callback)

    def finish(self, leave: int = 0) -> None:
        while len(self._queue) > leave:
            try:
                self._queue.popleft()()
            except BaseException:
                self._queue.clear()  # later callbacks would record the failed work as done
                raise

    def _tokenise(self, name: str, documents: list[Document], file: str) -> None:
        workers = self._workers
        parts: list[Tokenised] = []

        def collect(future: Future[Tokenised]) -> None:
            try:
                parts.append(future.result())
            except Exception as error:  # from the tokenizer or from Ray
                cause = (str(error).strip() or type(error).__name__).splitlines()[-1]
                raise InputError(f"Cannot tokenise {file}: {cause}") from error

        def write() -> None:
            info, data = pack_shard(name, parts)
            write_atomically(self._folder.shard(name), data)
            self.ready[name] = info
            self.built.add(name)

        self._started.add(name)
        for batch in _groups(documents, workers.batch_chars):
            self.then(partial(collect, workers.submit(batch)))
            self.finish(leave=workers.max_pending)
        self.then(write)


def _groups(documents: Iterable[Document], max_chars: int) -> Iterator[list[Document]]:
    group, size = [], 0
    for document in documents:
        group.append(document)
        size += len(document.text) + _CHARS_A_DOCUMENT
        if size >= max_chars:
            yield group
            group, size = [], 0
    if group:
        yield group
