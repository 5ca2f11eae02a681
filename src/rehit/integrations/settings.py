"""Identifies a framework's embedding model by its settings."""

import re
from typing import Any

from rehit.core.errors import ConfigError
from rehit.library.fingerprint import UnstableValueError, value_digest
from rehit.library.fingerprint.sdk_adapter import base_url_behind

# Settings that say how to reach a model, not which vectors it gives.
_PLUMBING = re.compile(
    r"client|callback|api_key|api_token|token_provider|timeout|retries|retry_|progress|batch_size|num_workers"
    r"|rate_limiter|embeddings_cache|cache_folder|cache_dir"
)


def settings_digest(embeddings: Any) -> str:
    """The model's name and a hash of its Pydantic fields. Raises ConfigError if they cannot identify it."""
    kind = type(embeddings)
    advice = f'Name the model that this {kind.__name__} runs, with model="…"'
    names = [name for name in getattr(kind, "__pydantic_fields__", ()) if not _PLUMBING.search(name)]
    fields = {name: getattr(embeddings, name) for name in names}
    if all(isinstance(value, str | None) and value in (None, "unknown") for value in fields.values()):
        raise ConfigError(f"{advice}: it has no settings to tell it by.")
    try:
        # No field shows the base URL if it came from the caller or the environment.
        service = base_url_behind(getattr(embeddings, "client", None))
        digest = value_digest((kind, fields, embeddings.__pydantic_extra__, service))
    except UnstableValueError as error:
        raise ConfigError(f"{advice}: its settings hold {error}.") from None
    return f"{fields.get('model') or fields.get('model_name') or kind.__name__}@{digest[:24]}"
