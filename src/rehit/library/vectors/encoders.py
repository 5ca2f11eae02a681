"""An embedding function or a sentence-transformers model, with all that decides its vectors."""

from collections.abc import Callable
from typing import Any, NamedTuple

from rehit.core.errors import ConfigError
from rehit.library.fingerprint import value_digest
from rehit.library.fingerprint.foreign import is_instance
from rehit.library.fingerprint.identity import FunctionIdentity
from rehit.library.fingerprint.origins import qualified_name
from rehit.library.fingerprint.values import without_addresses


class Encoder(NamedTuple):
    function: Callable[..., Any]
    model: str
    identity: Callable[[], str]


def encoder_for(source: Any, model: str | None, role: str) -> Encoder:
    if model is not None and (not isinstance(model, str) or not model.strip()):
        raise ConfigError(f"model names the embedding model and its revision, as text; got {model!r}")
    if is_instance(source, "sentence_transformers", "SentenceTransformer"):
        method = getattr(source, f"encode_{role}") if role in ("query", "document") else source.encode
        return _of_model(source, method, model, role)
    owner = getattr(source, "__self__", None)
    if is_instance(owner, "sentence_transformers", "SentenceTransformer"):
        return _of_model(owner, source, model, role)
    if not callable(source):
        raise ConfigError(
            f"embedder takes a function of a list, or a SentenceTransformer, not {type(source).__name__}"
        )
    if model is not None:
        return Encoder(source, model, lambda: model)
    return Encoder(source, qualified_name(source), FunctionIdentity(source, None, option="model").digest)


def _of_model(network: Any, method: Callable[..., Any], model: str | None, role: str) -> Encoder:
    """The weights are hashed once, so a model that was fine-tuned under the same name shares nothing."""
    weights = {name: value_digest(tensor.cpu()) for name, tensor in network.state_dict().items()}
    tokenizer: Any = getattr(network, "tokenizer", None)
    vocabulary = sorted(tokenizer.get_vocab().items()) if hasattr(tokenizer, "get_vocab") else None
    fixed = value_digest((weights, vocabulary, without_addresses(repr(network)), method.__name__, model))
    name = model or getattr(network.model_card_data, "base_model", None) or "sentence-transformers"

    def identity() -> str:
        # These are commonly set after loading, and between calls.
        settings = ("max_seq_length", "truncate_dim", "prompts", "default_prompt_name")
        return value_digest((fixed, [getattr(network, setting, None) for setting in settings]))

    return Encoder(method, str(name), identity)
