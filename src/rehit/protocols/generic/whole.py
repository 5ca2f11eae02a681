"""APIs whose reply is stored as it came, under a key made of the whole JSON request."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from rehit.core.entry import Layer
from rehit.core.prices import Usage
from rehit.core.reasons import Reason
from rehit.protocols.base import (
    JSON_TYPE,
    PLAIN,
    STREAM,
    Answer,
    Api,
    BadRequest,
    ParsedRequest,
    Unstorable,
    field_at,
)
from rehit.protocols.canonical import (
    bypassed,
    canonical_fields,
    identity_headers,
    identity_of,
    is_encoded,
    model_name,
)
from rehit.protocols.ignore import IgnoreRule, rules_for, without_fields
from rehit.protocols.json_text import load_request, loads
from rehit.protocols.remote_content import has_remote_media
from rehit.protocols.text import MISSHAPEN
from rehit.protocols.usage import token_count


class WholeRequestApi(Api):
    """An API such as reranking, which needs no conversion: a stream and a plain reply have separate keys."""

    layer: ClassVar[str] = Layer.ANSWER
    harmless: ClassVar[frozenset[str]] = frozenset()
    result_fields: ClassVar[tuple[str, ...]] = ()  # a reply has its result in one of these

    def _parse(
        self, body: bytes, headers: Mapping[str, str], ignore: Sequence[IgnoreRule], path: str
    ) -> ParsedRequest | None:
        if is_encoded(headers):
            return bypassed(Reason.ENCODED)
        try:
            fields, is_exact = load_request(body)
        except BadRequest:  # some of these routes also take forms and raw bytes
            return None
        if type(fields) is not dict or not self._has_shape(fields):
            return None
        model, stream = model_name(fields.get("model")), self._asks_for_stream(fields, path)
        rules = rules_for(ignore, model or self.model_in(path))
        canonical = without_fields(canonical_fields(fields, self.harmless, {}), rules)
        keyed_headers = identity_headers(headers)
        return ParsedRequest(
            body=fields,
            model=model,
            identity=identity_of(keyed_headers, canonical),
            form=STREAM if stream else PLAIN,
            stream=stream,
            bypass=self._bypass(fields, headers) if is_exact else Reason.UNUSUAL,
            canonical=canonical,
            headers=keyed_headers,
        )

    def has_remote_content(self, query: ParsedRequest) -> bool:
        return has_remote_media(query.body)

    def read(self, query: ParsedRequest, content_type: str, body: bytes) -> Answer | Unstorable:
        try:
            if self.is_stream(content_type):
                reply, fault = self._read_stream(body)
            else:
                reply, fault = loads(body), None
            usage = self._usage_in(reply)
            fault = fault or (Reason.ERROR if reply.get("error") else self._fault(reply))
        except MISSHAPEN:
            return Unstorable(Reason.MALFORMED)
        if fault:
            return Unstorable(fault, usage)
        return Answer(body=body, content_type=content_type or JSON_TYPE, form=query.form, usage=usage)

    def render(self, query: ParsedRequest, answer: Answer) -> tuple[str, bytes] | None:
        return (answer.content_type, answer.body) if query.form == answer.form else None

    def _has_shape(self, fields: dict[str, Any]) -> bool:
        return self.prompt_field in fields

    def _asks_for_stream(self, fields: dict[str, Any], path: str) -> bool:
        return bool(fields.get("stream"))

    def _bypass(self, fields: dict[str, Any], headers: Mapping[str, str]) -> Reason | None:
        return None

    def _read_stream(self, body: bytes) -> tuple[dict[str, Any], Reason | None]:
        """What the stream amounts to, and its fault. Only APIs with a `framing` need it."""
        raise ValueError("this API has no streams")

    def _usage_in(self, reply: dict[str, Any]) -> Usage | None:
        return self.usage(reply.get("usage"))

    def _fault(self, reply: dict[str, Any]) -> Reason | None:
        results = [field_at(reply, name) for name in self.result_fields]
        if all(result is None for result in results):
            return Reason.MALFORMED
        return None if any(results) else Reason.EMPTY


class TokenCountApi(WholeRequestApi):
    """Counts a prompt's tokens. Hosted tools bypass, since the text that they add can change."""

    def _has_shape(self, fields: dict[str, Any]) -> bool:
        return bool(fields)

    def _asks_for_stream(self, fields: dict[str, Any], path: str) -> bool:
        return False

    def _fault(self, reply: dict[str, Any]) -> Reason | None:
        return None if any(token_count(reply, name) for name in self.result_fields) else Reason.MALFORMED
