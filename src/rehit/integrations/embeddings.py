"""A framework's embedding model behind `Cache.embedder`."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rehit.core.errors import ConfigError
from rehit.library.cache import Cache, checked_cache
from rehit.library.clients.components import ComponentIdentities, settings_of
from rehit.library.fingerprint.identity import FunctionIdentity


class CachedModel:
    """Makes embedders from a model's methods. Each is keyed by the model's present code and settings.

    `name` stands for the code and for what cannot be hashed. `options` go to `Cache.embedder`.
    """

    def __init__(self, model: Any, cache: Cache, name: str | None, options: dict[str, Any]) -> None:
        self._model, self._cache, self._options = model, checked_cache(cache), options
        if name is None and settings_of(model) is model:
            raise ConfigError(
                f'Name the model that this {type(model).__name__} runs, with model="…": it has no '
                "settings to tell it by."
            )
        known = (getattr(model, field, None) for field in ("model", "model_name"))
        self.name = name or next(
            (text for text in known if text and isinstance(text, str)), type(model).__name__
        )
        self._identities = ComponentIdentities(name, "model")
        self._digest = self.identity().digest()
        self._hashing: set[int] = set()  # the threads that are in `digest`

    def digest(self) -> str:
        """For `__cache_key__`. Hashing the model makes a running embedder check its key, which asks again."""
        if (thread := threading.get_ident()) in self._hashing:
            return self._digest
        self._hashing.add(thread)
        try:
            digest = self._digest = self.identity().digest()
        finally:
            self._hashing.remove(thread)
        return digest

    def identity(self) -> FunctionIdentity:
        return self._identities.of(self._model)

    def embedders(self, embed: Callable[..., Any], aembed: Callable[..., Any], role: str) -> tuple[Any, Any]:
        """A sync and an async embedder that share their vectors."""
        plain, awaited = (
            self._cache.embedder(function, model=self.name, role=role, **self._options)
            for function in (_Method(self, embed), _AsyncMethod(self, aembed))
        )
        return plain, awaited


@dataclass(eq=False)
class _Method:
    model: CachedModel
    function: Callable[..., Any]

    def __cache_key__(self) -> str:
        return self.model.digest()

    def __call__(self, texts: list[str]) -> Any:
        with self.model.identity().start():
            try:
                return self.function(texts)
            finally:
                self.model.identity()  # what the model has changed in itself is then no input


class _AsyncMethod(_Method):
    async def __call__(self, texts: list[str]) -> Any:
        with self.model.identity().start():
            try:
                return await self.function(texts)
            finally:
                self.model.identity()
