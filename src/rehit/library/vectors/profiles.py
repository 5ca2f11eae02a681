"""A user's rolling vector: S ← decay·S + e for each message's unit vector e, served at unit length.

The entry keeps S, how many messages it covers and their digest. If those messages are no longer the
start of the history, because one was edited or deleted, S is built again.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import msgspec
import numpy as np

from rehit.core.errors import ConfigError, InputError
from rehit.library.fingerprint import value_digest
from rehit.library.fingerprint.arguments import argument_digest
from rehit.library.vectors.encoding import Matrix, unit_length
from rehit.library.vectors.vector_cache import Steps, VectorCache


class _Profile(msgspec.Struct, tag=1, tag_field="format"):
    total: list[float]
    num_messages: int
    digest: str


def update(
    vectors: VectorCache,
    embed: Callable[[list[Any]], Steps[Matrix]],
    user: str,
    history: Sequence[Any],
    decay: float,
    match: str,
) -> Steps[Matrix]:
    if not isinstance(decay, int | float) or not 0 < decay <= 1:
        raise ConfigError(f"decay must be above 0 and at most 1, not {decay!r}")
    if isinstance(history, str) or not isinstance(history, Iterable) or not (messages := list(history)):
        raise InputError("a profile needs the user's history: a list of one message or more, oldest first")
    section, message_keys = vectors.section, vectors.keys(messages)
    whose = argument_digest((user, float(decay), match), "a profile's user")
    key = section.key(vectors.identity, "profile", whose)
    began_at, known = section.clock(), None if vectors.is_off else section.read(key, _Profile)
    total: Any = 0.0
    new = messages
    if known and known.digest == value_digest(message_keys[: known.num_messages]):
        total, new = np.array(known.total), messages[known.num_messages :]
    if new:
        matrix = yield from embed(new)
        if np.shape(total) not in ((), matrix.shape[1:]):  # another model was stored under this name
            total, matrix = 0.0, (yield from embed(messages))
        units = unit_length(matrix.astype(np.float64))
        total = decay ** len(units) * total + decay ** np.arange(len(units))[::-1] @ units
        if np.isfinite(total).all() and not (vectors.is_off or vectors.has_read_more(new)):
            profile = _Profile(total.tolist(), len(message_keys), value_digest(message_keys))
            section.put([section.entry(key, msgspec.msgpack.encode(profile), began_at, 0)], 0)
    return unit_length(total).astype(np.float32)
