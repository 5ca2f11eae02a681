"""POST /api/embed, and the older /api/embeddings"""

import re
from typing import Any

from rehit.core.entry import Layer
from rehit.core.reasons import Reason
from rehit.protocols.generic.vectors import JsonRowsApi, vector_fault
from rehit.protocols.generic.whole import WholeRequestApi
from rehit.protocols.ollama.provider import OllamaApi

_PROMPT = re.compile(rb'"prompt"\s*:')


class OllamaEmbedApi(OllamaApi, JsonRowsApi):
    """Ollama's embeddings."""

    name = "ollama-embed"
    route = "/api/embed"
    harmless = frozenset({"keep_alive"})
    token_fields = ("prompt_eval_count",)


class OllamaEmbeddingApi(OllamaApi, WholeRequestApi):
    """Ollama's embedding of one prompt. Other servers have OpenAI's embeddings at the same path."""

    name = "ollama-embedding"
    route = "/api/embeddings"
    layer = Layer.EMBEDDING
    prompt_field = "prompt"
    harmless = frozenset({"keep_alive"})

    def fits(self, body: bytes) -> bool:
        return _PROMPT.search(body) is not None

    def _fault(self, reply: dict[str, Any]) -> Reason | None:
        return vector_fault(reply["embedding"])
