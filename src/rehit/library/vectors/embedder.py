"""`cache.embedder`: only the items without a stored vector reach the model."""

import asyncio
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rehit.core.errors import InputError
from rehit.library.fingerprint.foreign import is_instance
from rehit.library.section import Section
from rehit.library.vectors import folders, profiles
from rehit.library.vectors.encoders import Encoder
from rehit.library.vectors.encoding import Matrix
from rehit.library.vectors.vector_cache import Steps, T, VectorCache, Work, compose

if TYPE_CHECKING:
    from rehit.library.approximate.lookalikes import LookAlikes


@dataclass(eq=False, repr=False)
class BaseEmbedder:
    """What the sync and async embedders share. Keyword options reach the function and the key."""

    _encoder: Encoder
    _section: Section
    _role: str
    _match: str
    _lookalikes: "LookAlikes | None"

    def __cache_key__(self) -> object:
        return self._encoder.__cache_key__(), self._role, self._match

    def _vectors(self, options: dict[str, Any]) -> VectorCache:
        return VectorCache(self._section, self._encoder, self._role, options, self._lookalikes)

    def _embed(self, items: Any, /, **options: Any) -> Steps[Matrix]:
        is_single = isinstance(items, str | bytes | os.PathLike) or is_instance(items, "PIL.Image", "Image")
        if not is_single and (isinstance(items, dict) or not isinstance(items, Iterable)):
            raise InputError(f"an embedder takes a text or a list of items, not a {type(items).__name__}")
        listed, vectors = [items] if is_single else list(items), self._vectors(options)
        matrix = yield from compose(vectors, listed) if self._match == "sentences" else vectors.embed(listed)
        return matrix[0] if is_single else matrix


class Embedder(BaseEmbedder):
    """Embeds items with a sync function, and caches each item's vector."""

    def __call__(self, items: Any, /, **options: Any) -> Matrix:
        """An array of shape (n, d) for n items, or of shape (d,) for one text, picture or file."""
        return self._run(self._embed(items, **options), **options)

    def sync(
        self,
        folder: folders.Folder,
        include: Sequence[str] = ("*",),
        *,
        name: str | None = None,
        max_chars: int = folders.MAX_CHUNK_CHARS,
        have: Iterable[str] | None = None,
    ) -> folders.FolderSync:
        """Embed a folder in chunks, and report the chunks added and removed.

        `have` is the ids that the index holds. Without it, the index is taken to hold the last sync's chunks.
        """
        return self._run(folders.sync(self._vectors({}), self._embed, folder, include, name, max_chars, have))

    def profile(self, user: str, history: Sequence[Any], *, decay: float = 0.9) -> Matrix:
        """Return the unit vector of a user's history, given oldest first. Only new messages are embedded."""
        return self._run(profiles.update(self._vectors({}), self._embed, user, history, decay, self._match))

    def _run(self, steps: Steps[T], /, **options: Any) -> T:
        wanted, result = _advance(steps, None)
        while wanted is not None:
            with wanted.running:
                vectors = self._encoder.function(wanted.items, **options)
            wanted, result = _advance(steps, vectors)
        return result  # type: ignore[no-any-return]


class AsyncEmbedder(BaseEmbedder):
    """An `Embedder` for an async function. Files and the store are read off the event loop."""

    async def __call__(self, items: Any, /, **options: Any) -> Matrix:
        return await self._run(self._embed(items, **options), **options)

    async def sync(
        self,
        folder: folders.Folder,
        include: Sequence[str] = ("*",),
        *,
        name: str | None = None,
        max_chars: int = folders.MAX_CHUNK_CHARS,
        have: Iterable[str] | None = None,
    ) -> folders.FolderSync:
        return await self._run(
            folders.sync(self._vectors({}), self._embed, folder, include, name, max_chars, have)
        )

    async def profile(self, user: str, history: Sequence[Any], *, decay: float = 0.9) -> Matrix:
        return await self._run(
            profiles.update(self._vectors({}), self._embed, user, history, decay, self._match)
        )

    async def _run(self, steps: Steps[T], /, **options: Any) -> T:
        wanted, result = await asyncio.to_thread(_advance, steps, None)
        while wanted is not None:
            with wanted.running:
                vectors = await self._encoder.function(wanted.items, **options)
            wanted, result = await asyncio.to_thread(_advance, steps, vectors)
        return result  # type: ignore[no-any-return]


def _advance(steps: Steps[Any], vectors: Any) -> tuple[Work | None, Any]:
    """The next items to embed, or else the job's result."""
    try:
        return steps.send(vectors), None
    except StopIteration as finished:
        return None, finished.value
