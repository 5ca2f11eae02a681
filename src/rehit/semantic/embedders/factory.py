"""Finds the embedder that a setting names."""

from importlib.metadata import entry_points
from typing import Any, NamedTuple

from rehit.core.errors import MissingExtraError
from rehit.semantic.embedders.base import Embedder, EmbedderError, FunctionEmbedder
from rehit.semantic.embedders.projection import ProjectedEmbedder, Projection
from rehit.semantic.options import SemanticOptions, upstream_model

ENTRY_POINTS = "rehit.embedders"


class Models(NamedTuple):
    embedder: Embedder  # embeds the users' questions
    local_embedder: Embedder  # embeds answers and pinned rows


def open_models(
    options: SemanticOptions, remote: Embedder | None = None, local_embedder: Embedder | None = None
) -> Models:
    """Opens both embedders. They are one model, unless questions use `remote` or a projection."""
    local_setting = "" if upstream_model(options.embedder) else options.embedder
    local_embedder = local_embedder or open_embedder(local_setting)
    embedder = remote or local_embedder
    if options.projection:
        embedder = ProjectedEmbedder(embedder, Projection.load(options.projection))
    return Models(embedder, local_embedder)


def open_embedder(setting: Any = "") -> Embedder:
    """Opens a function, a plugin (`name` or `name:argument`), a folder, a hub model or the default."""
    try:
        if callable(setting):
            return FunctionEmbedder(setting, getattr(setting, "__qualname__", type(setting).__qualname__))
        if isinstance(setting, Embedder):
            return setting
        name, _, argument = setting.partition(":")
        for plugin in entry_points(group=ENTRY_POINTS, name=name) if name else ():
            return FunctionEmbedder(plugin.load()(argument) if argument else plugin.load()(), setting)
        from rehit.semantic.embedders.models import DEFAULT_MODEL, ModelEmbedder

        return ModelEmbedder(setting or DEFAULT_MODEL)
    except (EmbedderError, MissingExtraError):
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise EmbedderError(f"The embedder {setting or '(default)'} cannot be loaded: {cause}") from error
