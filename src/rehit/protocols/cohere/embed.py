"""POST /v2/embed and /v1/embed"""

from collections.abc import Mapping, Sequence
from typing import Any

from rehit.core.reasons import Reason
from rehit.protocols.base import ParsedRequest
from rehit.protocols.cohere.provider import CohereApi
from rehit.protocols.generic.vectors import JsonRowsApi
from rehit.protocols.ignore import IgnoreRule


class CohereEmbedApi(CohereApi, JsonRowsApi):
    """Cohere's embeddings of texts. A row holds one input's vector in each of the requested types."""

    name = "cohere-embed"
    route = "/v2/embed"
    route_pattern = "/v[12]/embed"
    prompt_field = "texts"
    harmless = frozenset({"priority"})
    token_fields = ("meta.billed_units.input_tokens",)

    def _parse(
        self, body: bytes, headers: Mapping[str, str], ignore: Sequence[IgnoreRule], path: str
    ) -> ParsedRequest | None:
        query = super()._parse(body, headers, ignore, path)
        if query is not None and (query.body.get("images") or query.body.get("inputs")):
            query.bypass = Reason.UNUSUAL
        return query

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
