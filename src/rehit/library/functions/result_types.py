"""Names the classes in a stored result, and finds them again."""

import contextlib
import enum
import inspect
import sys
import typing
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from rehit.library.fingerprint.origins import calling_package, qualified_name
from rehit.library.functions import loaded_types


class ResultTypes:
    """Names the classes in results. Of two with one name, the one that the annotations lead to wins."""

    def __init__(
        self,
        annotations: Callable[[], Iterable[Any]] = tuple,
        names: dict[str, Any] | None = None,
        home: str = "",
    ) -> None:
        self._annotations, self._names, self._home = annotations, names or {}, home
        self._stored: dict[str, type] = {}  # the classes of the results that this process has stored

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

        return cls(annotations, names, calling_package())

    def label_of(self, kind: type) -> Any:
        """The class as plain data, or None if its instances cannot be stored."""
        if getattr(kind, "__pydantic_generic_metadata__", {}).get("origin"):
            return loaded_types.spelling(kind, self.label_of)
        if label := self._label(kind):
            self._stored[label] = kind
        return label

    def class_of(self, stored: Any) -> Any:
        """The inverse of `label_of`. Raises LookupError if the class is not there, or has changed."""
        return loaded_types.spelt(stored, self._named)

    def _label(self, kind: type) -> str | None:
        return loaded_types.label(kind, self._home)

    def _named(self, label: str) -> type | None:
        name = label.rpartition("(")[0] or label
        # The module is asked each time, since a notebook may have defined the class again.
        if (kind := loaded_types.in_a_module(name)) is not None:
            if kind is self._stored.get(label) or self._label(kind) == label:
                self._stored[label] = kind
                return kind  # type: ignore[no-any-return]
            if label not in self._stored:
                return None
        if label not in self._stored:
            annotated = self._discover()
            kinds = [kind for kind in annotated.values() if qualified_name(kind) == name]
            kinds = kinds or [kind for kind in self._names.values() if qualified_name(kind) == name]
            kinds = [kind for kind in kinds or loaded_types.anywhere(name) if self._label(kind) == label]
            if len(kinds) == 1:
                self._stored[label] = kinds[0]
        return self._stored.get(label)

    def _discover(self) -> dict[str, type]:
        """The classes in the annotations, those in their fields, and their subclasses."""
        by_label: dict[str, type] = {}
        direct, seen = list(self._annotations()), set()
        inherited: list[Any] = []
        while direct or inherited:
            is_direct = bool(direct)
            for kind in _classes_in((direct or inherited).pop()):
                if kind in seen:
                    continue
                seen.add(kind)
                label = self._label(kind)
                if label is None:
                    if inspect.isabstract(kind) and not kind.__module__.startswith("collections"):
                        inherited += kind.__subclasses__()
                else:
                    # Of two subclasses with one name, such as a notebook cell run twice, the later wins.
                    by_label.setdefault(label, kind)
                    inherited += type.__subclasses__(kind)
                (direct if is_direct else inherited).extend(self._field_annotations(kind))
        return by_label

    def _field_annotations(self, kind: type) -> Iterator[Any]:
        if self._label(kind) is None and not (issubclass(kind, dict) and hasattr(kind, "__total__")):
            return
        yield from (field.annotation for field in getattr(kind, "__pydantic_fields__", {}).values())
        for base in kind.__mro__:
            if not base.__module__.startswith(("pydantic.", "builtins")):
                scope = getattr(sys.modules.get(base.__module__), "__dict__", {})
                for annotation in inspect.get_annotations(base).values():
                    yield _resolved(annotation, scope, self._names | {kind.__name__: kind})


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
