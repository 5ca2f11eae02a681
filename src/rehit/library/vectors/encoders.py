"""An embedding function or a sentence-transformers model, with all that decides its vectors."""

from collections.abc import Callable
from typing import Any

from rehit.core.errors import ConfigError
from rehit.library.fingerprint import value_digest
from rehit.library.fingerprint.bulk import Bulk
from rehit.library.fingerprint.foreign import is_instance
from rehit.library.fingerprint.graph import Rules
from rehit.library.fingerprint.identity import FunctionIdentity, Run
from rehit.library.fingerprint.origins import calling_package
from rehit.library.fingerprint.values import plain_digest, without_addresses

# `model=` names the model, so a sync and an async function of one model share their vectors.
_NAMED = Rules(code=False, names=False, unhashable=False)
_SETTINGS = ("max_seq_length", "truncate_dim", "prompts", "default_prompt_name")
_SCALED_BY_BATCH = ("int8", "uint8")  # sentence-transformers takes these precisions' ranges from the batch


class Encoder:
    """An embedding function. It counts as a memoised function does, and `model` is its version."""

    def __init__(self, function: Callable[..., Any], model: str | None) -> None:
        self.function = function
        self._identity = FunctionIdentity(
            function, model, option="model", rules=_NAMED if model else None, home=calling_package()
        )
        self.model = model or self._identity.name

    def __cache_key__(self) -> object:
        return self._identity.subject

    def identity(self) -> str:
        digest = self._identity.digest()
        return self.model if digest == self._identity.subject.version else digest

    def start(self, items: list[Any]) -> Run:
        return Run(
            [(self._identity, self._identity.digest())], (item for item in items if isinstance(item, str))
        )

    def depends_on_the_batch(self, options: dict[str, Any]) -> bool:
        """Whether an item's vector depends on the other items, so that it cannot be cached."""
        words = self._identity.current().words
        is_scaled = options.get("precision") in _SCALED_BY_BATCH or (
            "precision" in words and not words.isdisjoint(_SCALED_BY_BATCH)
        )
        return is_scaled and words.isdisjoint(("ranges", "calibration_embeddings"))


class ModelEncoder(Encoder):
    """A sentence-transformers model, known by its present weights, so that it needs no name."""

    def __init__(self, network: Any, method: Callable[..., Any], model: str | None) -> None:
        self.function, self._network, self._given_name = method, network, model
        self.model = str(
            model or getattr(network.model_card_data, "base_model", None) or "sentence-transformers"
        )
        self._identity = FunctionIdentity(None)  # it captures nothing, but may open the files that items name
        self._last: tuple[Any, str] = None, ""

    def __cache_key__(self) -> object:
        return self.identity()

    def identity(self) -> str:
        network = self._network
        tokenizer: Any = getattr(network, "tokenizer", None)
        parts = (*network.parameters(), *network.buffers(), tokenizer)
        state: list[Any] = [bulk.digest() for part in parts if (bulk := Bulk.of(part, plain_digest))]
        state += [(id(module), module.extra_repr()) for module in network]
        last_state, fixed = self._last
        if state != last_state:
            weights = {name: value_digest(tensor.cpu()) for name, tensor in network.state_dict().items()}
            vocabulary = sorted(tokenizer.get_vocab().items()) if hasattr(tokenizer, "get_vocab") else None
            layers = without_addresses(repr(network))
            fixed = value_digest((weights, vocabulary, layers, self.function.__name__, self._given_name))
            self._last = state, fixed
        return value_digest((fixed, [getattr(network, setting, None) for setting in _SETTINGS]))


def encoder_for(source: Any, model: str | None, role: str) -> Encoder:
    if model is not None and (not isinstance(model, str) or not model.strip()):
        raise ConfigError(f"model names the embedding model and its revision, as text; got {model!r}")
    if is_instance(source, "sentence_transformers", "SentenceTransformer"):
        method = getattr(source, f"encode_{role}") if role in ("query", "document") else source.encode
        return ModelEncoder(source, method, model)
    owner = getattr(source, "__self__", None)
    if is_instance(owner, "sentence_transformers", "SentenceTransformer"):
        return ModelEncoder(owner, source, model)
    if not callable(source):
        raise ConfigError(
            f"embedder takes a function of a list, or a SentenceTransformer, not {type(source).__name__}"
        )
    return Encoder(source, model)
