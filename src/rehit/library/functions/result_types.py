"""The classes that a stored result may hold. They are reached from an annotation, never imported by name."""

import contextlib
import enum
import inspect
import sys
import typing
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from rehit.library.fingerprint.origins import qualified_name
from rehit.library.fingerprint.values import field_names


class ResultTypes:
    """The record and enum classes in some annotations, those in their fields, and their subclasses."""

    def __init__(self, annotations: Callable[[], Iterable[Any]], names: dict[str, Any] | None = None) -> None:
        self._annotations = annotations
        self._names = names or {}
        self._by_label: dict[str, type | None] = {}
        self._labels: dict[type, str] = {}

    @classmethod
    def returned_by(cls, function: Callable[..., Any]) -> "ResultTypes":
        """The types in a function's return annotation. Call it while decorating, to see local classes."""
        target = inspect.unwrap(getattr(function, "func", function))
        names = _local_classes()

        def annotations() -> list[Any]:
            scope = getattr(target, "__globals__", {}) | names
            with contextlib.suppress(ValueError, TypeError, NameError):
                return [_resolved(inspect.signature(function).return_annotation, scope)]
            return []

        return cls(annotations, names)

    def label_of(self, kind: type) -> str | None:
        if kind not in self._labels:
            self._discover()
        label = self._labels.get(kind)
        return label if label and self._by_label.get(label) is kind else None

    def named(self, label: str) -> type | None:
        if label not in self._by_label:
            self._discover()
        return self._by_label.get(label)

    def _discover(self) -> None:
        """Find the classes again. This runs for every unknown class, which may have been defined since."""
        by_label: dict[str, type | None] = {}
        labels: dict[type, str] = {}
        direct, seen = list(self._annotations()), set()
        inherited: list[Any] = []
        while direct or inherited:
            is_direct = bool(direct)
            for kind in _classes_in((direct or inherited).pop()):
                if kind in seen:
                    continue
                seen.add(kind)
                label = _label(kind)
                if label is None:
                    if inspect.isabstract(kind) and not kind.__module__.startswith("collections"):
                        inherited += kind.__subclasses__()
                else:
                    labels[kind] = label
                    # Of two subclasses with one name, such as a notebook cell run twice, the later wins.
                    by_label.setdefault(label, kind)
                    inherited += type.__subclasses__(kind)
                (direct if is_direct else inherited).extend(self._field_annotations(kind))
        self._by_label, self._labels = by_label, labels

    def _field_annotations(self, kind: type) -> Iterator[Any]:
        if _label(kind) is None and not (issubclass(kind, dict) and hasattr(kind, "__total__")):
            return
        yield from (field.annotation for field in getattr(kind, "__pydantic_fields__", {}).values())
        for base in kind.__mro__:
            if not base.__module__.startswith(("pydantic.", "builtins")):
                scope = getattr(sys.modules.get(base.__module__), "__dict__", {})
                for annotation in inspect.get_annotations(base).values():
                    yield _resolved(annotation, scope, self._names | {kind.__name__: kind})


def _label(kind: type) -> str | None:
    """A class's name and field names, so that a result stored before the class changed is a miss."""
    if issubclass(kind, enum.Enum):
        return qualified_name(kind)
    names = getattr(kind, "_fields", None) if issubclass(kind, tuple) else field_names(kind)
    return None if names is None else f"{qualified_name(kind)}({','.join(names)})"


def _classes_in(annotation: Any) -> Iterator[type]:
    pending, seen = [annotation], {}
    while pending:
        item = pending.pop()
        if item is None or id(item) in seen:
            continue
        seen[id(item)] = item
        if isinstance(item, enum.Enum):  # from a Literal
            yield type(item)
        elif isinstance(item, type):
            yield item
        else:
            pending += (typing.get_origin(item), *typing.get_args(item))
            if type(item).__name__ in ("TypeAliasType", "NewType", "TypeVar"):
                pending += (getattr(item, name, None) for name in ("__value__", "__supertype__", "__bound__"))


def _resolved(annotation: Any, scope: dict[str, Any], names: dict[str, Any] | None = None) -> Any:
    """The annotation with its quoted parts evaluated, where they can be."""
    holder = type("Holder", (), {"__annotations__": {"value": annotation}})
    try:
        return typing.get_type_hints(holder, scope, names or {})["value"]
    except Exception:  # an annotation may be any expression
        return annotation


def _local_classes() -> dict[str, type]:
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith("rehit."):
        frame = frame.f_back
    if frame is None or frame.f_locals is frame.f_globals:
        return {}
    return {name: value for name, value in frame.f_locals.items() if isinstance(value, type)}
