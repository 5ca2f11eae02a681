"""LangGraph's node cache, on a `rehit.Cache`."""

import asyncio
import re
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from rehit.core.bounded import BoundedMap
from rehit.core.disabling import is_disabled
from rehit.core.entry import INTERNAL_TAG, Entry, Layer, Selector
from rehit.core.extras import needs_extra
from rehit.integrations.misses import Lookup, callers_in
from rehit.library.cache import Cache, checked_cache
from rehit.library.clients.components import PerObject, describe_component, named_identity
from rehit.library.fingerprint import UnstableValueError, value_digest
from rehit.library.fingerprint.identity import FunctionIdentity
from rehit.library.fingerprint.sdk_adapter import describe_client
from rehit.library.functions.result_types import ResultTypes
from rehit.library.functions.results import ResultCodec
from rehit.library.notices import warn
from rehit.library.section import Section

with needs_extra("langgraph", "rehit.integrations.langgraph"):
    from langchain_core.messages import BaseMessage, RemoveMessage
    from langgraph.cache.base import BaseCache
    from langgraph.pregel import Pregel
    from langgraph.types import Send

__all__ = ["RehitNodeCache"]

Namespace = tuple[str, ...]
FullKey = tuple[Namespace, str]

_MODEL = "langgraph"  # what `purge(model=…)` calls these entries
_OF_A_TASK = "__pregel_ns_writes"  # how the namespace of a node's or a task's writes begins
_MAX_PENDING = 8192
_CODEC = ResultCodec(ResultTypes())
_GENERATED_ID = re.compile(r"lc_|run-|resp_|msg_|[0-9a-f]{8}-[0-9a-f]{4}-")


class RehitNodeCache(BaseCache):
    """Caches the nodes that have a `CachePolicy`. Pass it as `graph.compile(cache=…)`.

    LangGraph's key holds a node's name and input. This cache adds the node's present code, captured values
    and edges, and the run's context. `version` stands for the code and for what has no stable hash.
    """

    def __init__(
        self,
        cache: Cache,
        *,
        ttl: str | float | None = None,
        tags: Iterable[str] = (),
        version: object = None,
    ) -> None:
        super().__init__()
        self._section = checked_cache(cache)._section(Layer.FUNCTION, _MODEL, ttl, tags)
        FunctionIdentity(None, version)  # refuses a wrong version at once
        self._identities = PerObject(
            lambda runnable: named_identity(_describe(runnable), "A node", version, describe=_describe)
        )
        # LangGraph stores from another thread, and passes the very list of writes that the task held.
        self._misses: BoundedMap[int, tuple[Lookup, Any, list[str]]] = BoundedMap(_MAX_PENDING)

    def __cache_key__(self) -> str:
        return "rehit.RehitNodeCache"

    def get(self, keys: Sequence[FullKey]) -> dict[FullKey, Any]:
        lookups = self._begin(keys)
        return self._found(lookups, [lookup.section.get(lookup.key) for lookup, _ in lookups.values()])

    async def aget(self, keys: Sequence[FullKey]) -> dict[FullKey, Any]:
        lookups = self._begin(keys)
        return self._found(lookups, [await lookup.section.aget(lookup.key) for lookup, _ in lookups.values()])

    def set(self, pairs: Mapping[FullKey, tuple[Any, int | None]]) -> None:
        for entries, seconds in self._entries(pairs):
            self._section.put(entries, seconds)

    async def aset(self, pairs: Mapping[FullKey, tuple[Any, int | None]]) -> None:
        for entries, seconds in self._entries(pairs):
            await self._section.aput(entries, seconds)

    def clear(self, namespaces: Sequence[Namespace] | None = None) -> None:
        """Erase the results of the given nodes, or of all nodes, and nothing else in the store."""
        for tags in [()] if namespaces is None else [(_tag_of(namespace),) for namespace in namespaces]:
            self._section.store.purge(Selector(namespace=self._section.namespace, model=_MODEL, tags=tags))

    async def aclear(self, namespaces: Sequence[Namespace] | None = None) -> None:
        await asyncio.to_thread(self.clear, namespaces)

    def _section_for(self, namespace: Namespace, ttl: float | None) -> Section:
        tags = (*self._section.tags, _tag_of(namespace))
        return replace(
            self._section, tags=tags, ttl_seconds=self._section.ttl_seconds if ttl is None else ttl
        )

    def _begin(self, keys: Sequence[FullKey]) -> dict[FullKey, tuple[Lookup, Any]]:
        """A look-up and its task for each key that can be cached. A key of the program's own has no task."""
        if is_disabled():
            return {}
        loop = next(callers_in("langgraph.pregel."), {}).get("self")
        tasks = {task.cache_key[:2]: task for task in getattr(loop, "tasks", {}).values() if task.cache_key}
        lookups: dict[FullKey, tuple[Lookup, Any]] = {}
        for key in keys:
            if key in tasks:
                try:
                    lookups[key] = self._lookup_of(tasks[key], loop), tasks[key]
                except UnstableValueError as error:
                    warn(f"The node {tasks[key].name} was not cached: it depends on {error}.")
            elif _OF_A_TASK in key[0]:
                warn("A node was not cached: RehitNodeCache can tell its code only when its graph calls it.")
            else:
                lookups[key] = Lookup(self._section_for(key[0], None), _CODEC, (*key[0], key[1])), None
        return lookups

    def _lookup_of(self, task: Any, loop: Any) -> Lookup:
        namespace, name, ttl = task.cache_key
        identity, given = self._identities(task.proc), task.config["configurable"]
        # Each conversation has another thread_id, so that counts only for a node whose code names it.
        skipped = ("__", "checkpoint_", *(() if "thread_id" in identity.current().words else ("thread_id",)))
        settings = sorted((key, value) for key, value in given.items() if not key.startswith(skipped))
        context = getattr(given.get("__pregel_runtime"), "context", None)
        run = value_digest(
            (settings, context, *_read_by_edges_alone(task, loop)),
            lambda value: describe_component(value) or describe_client(value),
        )
        texts = (value for value in _leaves(task.input) if isinstance(value, str))
        return Lookup(self._section_for(namespace, ttl), _CODEC, (*namespace, name, run), identity, texts)

    def _found(
        self, lookups: dict[FullKey, tuple[Lookup, Any]], entries: list[Entry | None]
    ) -> dict[FullKey, Any]:
        found = {}
        for (key, (lookup, task)), entry in zip(lookups.items(), entries, strict=True):
            if (stored := lookup.value_of(entry)) is not None and entry is not None:
                self._section.meter.saved(entry.seconds)
                found[key] = list(map(_unpacked, _with_new_ids(*stored))) if task else stored[0]
            elif task is not None:
                given_ids = [item.id for item in _leaves(task.input) if isinstance(item, BaseMessage)]
                self._misses[id(task.writes)] = lookup, task.writes, given_ids
        return found

    def _entries(
        self, pairs: Mapping[FullKey, tuple[Any, int | None]]
    ) -> Iterator[tuple[list[Entry], float]]:
        for (namespace, name), (value, ttl) in pairs.items():
            if pending := self._misses.pop(id(value), None):
                lookup, _, given_ids = pending
                yield lookup.entries(
                    [list(map(_packed, value)), given_ids], f"The result of the node {namespace[-1]}"
                )
            elif _OF_A_TASK not in namespace and not is_disabled():
                lookup = Lookup(self._section_for(namespace, ttl), _CODEC, (*namespace, name))
                yield lookup.entries([value, []], "A value in LangGraph's cache")


def _tag_of(namespace: Namespace) -> str:
    return f"{INTERNAL_TAG}{_MODEL}:{value_digest(tuple(namespace))}"


def _read_by_edges_alone(task: Any, loop: Any) -> list[tuple[str, Any]]:
    """The state that the node's conditional edges read beyond its input. Their choice is cached with it."""
    readers = [reader for writer in task.writers if (reader := getattr(writer, "kwargs", {}).get("reader"))]
    if not readers:
        return []
    names = {name for reader in readers for name in _names(reader.keywords["select"])}
    if task.path[0] == "__pregel_pull":  # after a `Send`, the input is not the state
        names.difference_update(_names(loop.nodes[task.name].channels))
    return list(task.config["configurable"]["__pregel_read"](sorted(names)).items())


def _names(channels: str | Sequence[str]) -> Sequence[str]:
    return [channels] if isinstance(channels, str) else channels


def _describe(value: Any) -> Any:
    """What decides a node's writes: its function, and the edges and branches that LangGraph runs after it."""
    if isinstance(value, Pregel):
        reducers = {name: getattr(channel, "operator", None) for name, channel in value.channels.items()}
        return {name: (node.node, node.triggers) for name, node in value.nodes.items()}, reducers
    if type(value).__module__.startswith("langgraph."):
        match type(value).__name__:
            case "RunnableSeq":
                return tuple(value.steps)
            case "ChannelWrite":
                # LangGraph marks an absent value with a bare object.
                return [[part for part in entry if type(part) is not object] for entry in value.writes]
            case "RunnableCallable":
                function = value.func or value.afunc
                branch = getattr(function, "__self__", None)
                return (branch.path, branch.ends) if hasattr(branch, "ends") else (function, value.kwargs)  # type: ignore[union-attr]
    return describe_component(value)


def _packed(write: tuple[str, Any]) -> tuple[Any, ...]:
    """A write as plain data. A `Send` becomes its arguments, in a third place."""
    channel, value = write
    if isinstance(value, Send):
        return channel, None, {name: getattr(value, name) for name in Send.__slots__}
    return channel, value, None


def _unpacked(write: tuple[Any, ...]) -> tuple[str, Any]:
    channel, value, send = write
    return channel, Send(**send) if send else value


def _leaves(value: Any, depth: int = 6) -> Iterator[Any]:
    """The messages and other values in a state, or in a node's writes."""
    if isinstance(value, BaseMessage) or not depth:
        yield value
    elif isinstance(value, list | tuple | Mapping) or hasattr(value, "__dict__"):
        fields = value if isinstance(value, list | tuple | Mapping) else vars(value)
        for item in fields.values() if isinstance(fields, Mapping) else fields:
            yield from _leaves(item, depth - 1)
    else:
        yield value


def _with_new_ids(writes: list[Any], given_ids: list[str]) -> list[Any]:
    """A message that the node made gets a new id, or it would replace its earlier self in a thread."""
    new_ids: dict[str, str] = {}
    for item in _leaves(writes):
        is_made = (
            isinstance(item, BaseMessage) and not isinstance(item, RemoveMessage) and item.id not in given_ids
        )
        if (
            is_made
            and item.id
            and (_GENERATED_ID.match(item.id) or item.id == item.response_metadata.get("id"))
        ):
            item.id = new_ids.setdefault(item.id, str(uuid.uuid4()))
    return writes
