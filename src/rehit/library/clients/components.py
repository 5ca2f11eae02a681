"""Identifies a framework's model or step as `memoize` does a function: by its present code and settings."""

import dataclasses
import functools
import inspect
import re
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from rehit.library.clients.httpx_adapter import library_of
from rehit.library.fingerprint import origins
from rehit.library.fingerprint.identity import FunctionIdentity
from rehit.library.fingerprint.sdk_adapter import (
    clients_of_model,
    describe_client,
    describe_http_client,
    modules_of,
)
from rehit.library.fingerprint.values import without_addresses
from rehit.library.notices import warn

T = TypeVar("T")

WRAPPED = "__rehit_wrapped__"  # marks the subclass of a wrapped model

_COMPONENT_MODULES = frozenset(
    {"langchain_core.language_models.base", "langchain_core.embeddings.embeddings", "llama_index.core.schema"}
)
# A framework's settings that say how to reach a model or to watch it, and not what it answers.
_PLUMBING = re.compile(
    r"^(cache|verbose|tags|metadata|profile|custom_get_token_ids)$|callback|timeout|retries|retry_|progress"
    r"|batch_size|num_workers|rate_limiter|embeddings_cache|cache_folder|cache_dir"
)


class PerObject(Generic[T]):
    """A value for each live object. Pydantic models cannot be hashed, so a WeakKeyDictionary will not do."""

    def __init__(self, build: Callable[[Any], T]) -> None:
        self._build = build
        self._values: dict[int, T] = {}

    def __call__(self, owner: Any) -> T:
        if (value := self._values.get(id(owner))) is None:
            value = self._values.setdefault(id(owner), self._build(owner))
            weakref.finalize(owner, self._values.pop, id(owner), None)
        return value


@dataclasses.dataclass(eq=False)
class Settings:
    """A component's class and settings, as attributes.

    A component keeps one of these, so that a counter which it raises is known for its own side effect.
    """


class ComponentIdentities:
    """The identity of each model or step that an adapter meets. `version` stands for their code."""

    def __init__(self, version: object, option: str = "version") -> None:
        FunctionIdentity(None, version, option=option)  # refuses a wrong version at once
        self._identities = PerObject(
            lambda component: named_identity(
                settings_of(component), f"This {type(component).__name__}", version, option
            )
        )

    def of(self, component: Any) -> FunctionIdentity:
        settings_of(component)
        return self._identities(component)


def named_identity(
    parts: Any, subject: str, version: object, option: str = "version", describe: Any = None
) -> FunctionIdentity:
    """The identity of `parts`, with a warning about `subject` if it holds only in this process."""
    identity = FunctionIdentity(
        parts, version, option=option, describe=describe or describe_component, warns=False
    )
    if unstable := identity.unstable:
        warn(
            f"{subject} holds what has no stable hash: {', '.join(unstable[:3])}. Its results are reused "
            f'only with the same object. To keep them, pass {option}="…" and change it whenever they would.'
        )
    return identity


def describe_component(value: Any) -> Any:
    """Stands for a component or an HTTP client inside another value."""
    if type(value).__name__.endswith("FunctionWrapper"):  # LlamaIndex's tracing puts one around each method
        return (value.__wrapped__,)
    if library_of(value):
        return describe_http_client(value)
    is_component = hasattr(type(value), "__pydantic_fields__") and modules_of(value) & _COMPONENT_MODULES
    return settings_of(value) if is_component and not hasattr(value, "__cache_key__") else None


def original_class(component: Any) -> Any:
    """The component's class, from before `cache.wrap` gave it a subclass."""
    kind = type(component)
    return kind.__base__ if WRAPPED in vars(kind) else kind


def settings_of(component: Any) -> Any:
    """The component's present settings. A plain object is its own settings."""
    if hasattr(component, "__cache_key__") or not hasattr(type(component), "__pydantic_fields__"):
        return component
    settings, private_names = _first_sight(component)
    kind, private = original_class(component), component.__pydantic_private__ or {}
    own = _declared_by_the_program(kind)
    found = {
        name: value for name, value in vars(component).items() if name in own or _is_a_setting(kind, name)
    }
    found |= component.__pydantic_extra__ or {}
    found |= {name: private[name] for name in own if name in private}
    found |= {name: _outline(getattr(component, name, None)) for name in private_names - own}
    present = {
        name: value for name, value in sorted(found.items()) if value is not None and not _is_stock(value)
    }
    present["__kind__"] = kind
    if present.keys() == vars(settings).keys():
        vars(settings).update(present)
    else:
        settings.__dict__ = present
    return settings


@PerObject
def _first_sight(component: Any) -> tuple[Settings, set[str]]:
    """The private attributes that count. Those that are set later are built from the fields, on first use."""
    private = {**(component.__pydantic_private__ or {}), **clients_of_model(component)}
    return Settings(), {name for name, value in private.items() if name.startswith("_") and value is not None}


def _outline(value: Any) -> Any:
    """What counts of a framework's private attribute: a client or function that the caller may have given."""
    if isinstance(value, functools.partial):
        return _outline(value.func), without_addresses(repr((value.args, value.keywords)))
    if inspect.ismethod(value) and not _is_the_programs(
        type(value.__self__)
    ):  # a tokenizer's, which prints its name
        return without_addresses(repr(value))
    if callable(value) and (inspect.isroutine(value) or _is_the_programs(type(value))):
        return value if _is_the_programs(inspect.unwrap(value)) else origins.qualified_name(value)
    if isinstance(value, str | int | float) or describe_client(value) or describe_component(value):
        return value
    return None


def _is_a_setting(kind: Any, name: str) -> bool:
    is_position = name == "i" and any(
        ".fake" in base.__module__ for base in kind.__mro__
    )  # in LangChain's fakes
    return name in kind.__pydantic_fields__ and not _PLUMBING.search(name) and not is_position


def _is_stock(value: Any) -> bool:
    """Whether this is an HTTP client that names no service and no account."""
    return bool(library_of(value)) and not any(describe_http_client(value))


@functools.lru_cache(maxsize=256)
def _declared_by_the_program(kind: type) -> frozenset[str]:
    """The fields and private attributes that the program's own classes add. All of those count."""

    def names(base: type) -> set[str]:
        return {*getattr(base, "__pydantic_fields__", ()), *getattr(base, "__private_attributes__", ())}

    return frozenset(
        names(kind).difference(*(names(base) for base in kind.__mro__ if not _is_the_programs(base)))
    )


def _is_the_programs(definition: Any) -> bool:
    return origins.is_own(origins.globals_of(getattr(definition, "__module__", None) or "builtins"), "")
