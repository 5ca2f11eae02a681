"""Tells in about a microsecond whether anything that a fingerprint was taken from has changed."""

import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain
from operator import call, eq, is_, not_
from typing import Any

ABSENT: Any = type("Absent", (), {"__slots__": ()})()

_LONG = 256
_FLAT = ({str}, {bytes}, {int}, {float})
_END = (ABSENT,)  # follows each view, so that an item that moves to the next container shows


class Watch:
    """Holds probes and live views of containers, with the very objects that each of them gave."""

    def __init__(self) -> None:
        self._probes: list[Callable[[], Any]] = []
        self._answers: list[Any] = []
        self._views: list[Iterable[Any]] = []
        self._items: list[Any] = []

    def holds(self) -> bool:
        try:
            if not all(map(is_, map(call, self._probes), self._answers)):
                return False
            return not self._views or all(map(is_, chain.from_iterable(self._views), self._items))
        except Exception:  # something is gone, or is being changed
            return False

    def probe(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call the function, and expect the same object from it later."""
        answer = function(*args)
        self._probes.append(partial(function, *args) if args else function)
        self._answers.append(answer)
        return answer

    def attribute(self, value: Any, name: str) -> Any:
        """Watch a stored attribute, without keeping its object alive."""
        return self.probe(getattr, weakly(value), name, ABSENT)

    def equal(self, function: Callable[[], Any]) -> Any:
        """Call a function that builds its answer anew, and expect an answer of the same content later."""
        try:
            answer = function()
        except Exception:
            self.never()  # it may work at the next call
            raise
        atoms = _atoms(answer)
        self._probes.append(lambda: _are_same(_atoms(function()), atoms))
        self._answers.append(True)
        return answer

    def never(self) -> None:
        self.probe(object)

    def items(self, view: Iterable[Any]) -> list[Any]:
        """Watch a container's items, and return a copy that other threads cannot change."""
        items = list(view)
        if type(view) is list and len(items) > _LONG and set(map(type, items)) in _FLAT:
            self.probe(eq, view, items)  # ten times quicker
        else:
            self._views += (view, _END)
            self._items += (*items, ABSENT)
        return items

    def pairs(self, mapping: Any) -> dict[Any, Any]:
        if type(mapping) in (dict, OrderedDict) and not mapping:  # as most of a torch module's are
            return {} if self.probe(not_, mapping) else self.pairs(mapping)
        return dict(zip(self.items(mapping.keys()), self.items(mapping.values()), strict=False))

    def mark(self) -> tuple[int, int, int]:
        return len(self._probes), len(self._views), len(self._items)

    def undo(self, mark: tuple[int, int, int]) -> None:
        probes, views, items = mark
        del self._probes[probes:], self._answers[probes:], self._views[views:], self._items[items:]


def weakly(value: Any) -> Any:
    try:
        return weakref.proxy(value)
    except TypeError:
        return value


def reference(value: Any, on_death: Callable[[Any], Any] | None = None) -> Callable[[], Any]:
    """A weak reference if the value allows one, and otherwise a strong one."""
    try:
        return weakref.ref(value, on_death)
    except TypeError:
        return lambda: value


def _atoms(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return [type(value), *_atoms(list(value.items()))]
    if isinstance(value, tuple | list | set | frozenset | deque):
        return [type(value), len(value), *chain.from_iterable(map(_atoms, value))]
    return [value]


def _are_same(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(
        ours is theirs
        or (type(ours) is type(theirs) and type(ours) in (str, bytes, int, float) and ours == theirs)
        for ours, theirs in zip(first, second, strict=True)
    )
