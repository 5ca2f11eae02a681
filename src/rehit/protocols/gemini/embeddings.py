"""Google's embeddings: :batchEmbedContents and :embedContent, and Vertex AI's :predict."""

from typing import Any

from rehit.core.entry import Layer
from rehit.core.prices import Usage
from rehit.core.reasons import Reason
from rehit.protocols.gemini.provider import GoogleApi, gemini_usage
from rehit.protocols.generic.vectors import JsonRowsApi, vector_fault
from rehit.protocols.generic.whole import WholeRequestApi
from rehit.protocols.usage import token_count


class BatchEmbedApi(GoogleApi, JsonRowsApi):
    """Gemini's embeddings. Each input is a request of its own, with its task and its size."""

    name = "gemini-embeddings"
    route = ":batchEmbedContents"
    prompt_field = "requests"
    input_type = dict
    token_fields = ("usageMetadata.promptTokenCount", "usageMetadata.totalTokenCount")

    def inputs_body(self, model: str, texts: list[str]) -> dict[str, Any]:
        contents = ({"parts": [{"text": text}]} for text in texts)
        return {"requests": [{"model": f"models/{model}", "content": content} for content in contents]}


class EmbedApi(GoogleApi, WholeRequestApi):
    """Gemini's embedding of a single input."""

    name = "gemini-embedding"
    route = ":embedContent"
    layer = Layer.EMBEDDING
    prompt_field = "content"

    def _usage_in(self, reply: dict[str, Any]) -> Usage | None:
        return gemini_usage(reply.get("usageMetadata"))

    def _fault(self, reply: dict[str, Any]) -> Reason | None:
        return vector_fault(reply["embedding"])


class PredictEmbeddingsApi(GoogleApi, JsonRowsApi):
    """Vertex AI's embedding models. Any kind of model can stand behind :predict, so the name must say so."""

    name = "vertex-embeddings"
    route = ":predict"
    prompt_field = "instances"
    input_type = dict
    rows_field = "predictions"

    def serves(self, path: str) -> bool:
        return super().serves(path) and "/publishers/google/" in path and "embedding" in self.model_in(path)

    def _usage_in(self, reply: dict[str, Any], rows: list[Any]) -> Usage | None:
        tokens = sum(token_count(row, "embeddings.statistics.token_count") for row in rows)
        return Usage(input=tokens) if tokens else None
