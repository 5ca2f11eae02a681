"""POST /v2/embed and /v1/embed"""

import re
from typing import Any

from rehit.core.entry import Layer
from rehit.core.prices import Usage
from rehit.core.reasons import Reason
from rehit.protocols.base import ParsedRequest
from rehit.protocols.cohere.provider import CohereApi
from rehit.protocols.generic.vectors import JsonRowsApi, vector_fault
from rehit.protocols.generic.whole import WholeRequestApi
from rehit.protocols.usage import token_count

_MEDIA = re.compile(rb'"(images|inputs)"\s*:\s*\[\s*[^\s\]]')


class CohereEmbedApi(CohereApi, JsonRowsApi):
    """Cohere's embeddings of texts. A row holds one input's vector in each of the requested types."""

    name = "cohere-embed"
    route = "/v2/embed"
    route_pattern = "/v[12]/embed"
    prompt_field = "texts"
    harmless = frozenset({"priority"})
    token_fields = ("meta.billed_units.input_tokens",)

    def inputs_body(self, model: str, texts: list[str]) -> dict[str, Any]:
        return super().inputs_body(model, texts) | {"input_type": "clustering", "embedding_types": ["float"]}

    def _take_rows(self, reply: dict[str, Any]) -> list[Any]:
        if "texts" in reply:
            reply["texts"] = []  # other callers' inputs must not be stored beside each row
        if type(reply["embeddings"]) is not dict:
            return super()._take_rows(reply)
        by_type = {kind: vectors for kind, vectors in reply.pop("embeddings").items() if vectors}
        return [dict(zip(by_type, row, strict=True)) for row in zip(*by_type.values(), strict=True)]

    def _with_rows(self, query: ParsedRequest, envelope: dict[str, Any], rows: list[Any]) -> dict[str, Any]:
        echo = {"texts": self.inputs(query)} if "texts" in envelope else {}
        vectors = {kind: [row[kind] for row in rows] for kind in rows[0]} if type(rows[0]) is dict else rows
        return envelope | echo | {"embeddings": vectors}


class CohereMediaEmbedApi(CohereApi, WholeRequestApi):
    """Cohere's embeddings of images, or of inputs that mix images and text, keyed on the whole request."""

    name = "cohere-embed-media"
    route = CohereEmbedApi.route
    route_pattern = CohereEmbedApi.route_pattern
    layer = Layer.EMBEDDING
    prompt_field = "inputs"

    def fits(self, body: bytes) -> bool:
        return _MEDIA.search(body) is not None

    def _has_shape(self, fields: dict[str, Any]) -> bool:
        return True

    def _usage_in(self, reply: dict[str, Any]) -> Usage | None:
        return Usage(input=token_count(reply, "meta.billed_units.input_tokens"))

    def _fault(self, reply: dict[str, Any]) -> Reason | None:
        return vector_fault(reply["embeddings"])
