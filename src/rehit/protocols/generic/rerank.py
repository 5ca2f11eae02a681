"""POST …/rerank, as Cohere, Jina, Voyage and vLLM serve it."""

from typing import Any

from rehit.core.prices import Usage
from rehit.protocols.base import PATH_PREFIX, ParsedRequest, Resemblance
from rehit.protocols.generic.whole import WholeRequestApi
from rehit.protocols.json_text import dumps
from rehit.protocols.remote_content import has_remote_media
from rehit.protocols.usage import token_count


class RerankApi(WholeRequestApi):
    """Orders documents by their relevance. Some models score them together, so a batch is not split."""

    name = "rerank"
    route = "/rerank"
    prefix_pattern = f"({PATH_PREFIX}|/v2)"
    prompt_field = "query"
    result_fields = ("results", "data")

    def recognises(self, body: dict[str, Any]) -> Resemblance:
        return Resemblance.DISTINCT if body.keys() >= {"query", "documents"} else Resemblance.NONE

    def has_remote_content(self, query: ParsedRequest) -> bool:
        """A document's own `url` field is only text to the model."""
        documents = query.body.get("documents")
        parts = [query.body["query"], *(documents if type(documents) is list else [documents])]
        return any(type(part) is dict and has_remote_media(part | {"url": None}) for part in parts)

    def error_body(self, status: int, message: str) -> bytes:
        return dumps({"message": message, "detail": message})  # Cohere reads the first, the others the second

    def usage(self, counts: Any) -> Usage | None:
        tokens = token_count(counts, "total_tokens")
        return Usage(input=tokens) if tokens else None
