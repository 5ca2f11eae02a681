"""Reads a request for a cassette. Its key leaves out the credential, the secret and the upstream's URL."""

from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from rehit.core.keys import derive_key
from rehit.core.reasons import Reason
from rehit.pipeline.exchange import Request
from rehit.pipeline.options import PipelineOptions
from rehit.pipeline.request.credentials import bare, split_query
from rehit.pipeline.request.reader import KeyedRequest, RequestReader
from rehit.protocols.base import PLAIN, Answer, Api, ParsedRequest
from rehit.protocols.json_text import dumps
from rehit.protocols.registry import find_api, is_model_list
from rehit.protocols.screening import all_text
from rehit.replay.log import MASKED, masked
from rehit.run.cassettes.recording import damaged, read_recording, shown_request

_NO_SECRET = bytes(32)
_NEVER_RECORDED = (Reason.RULE, Reason.ENCODED, Reason.UNUSUAL)


class CassetteCall(NamedTuple):
    """A call that a cassette can hold: one to a cached route, or for the list of models."""

    route: str
    key: str
    api: Api | None = None
    query: ParsedRequest | None = None
    keyed: KeyedRequest | None = None
    sample: int = 1

    @property
    def offline_only(self) -> str:
        """Why the gateway would not cache it. Such a call is replayed only where it cannot be made."""
        return Reason.ROUTE if self.keyed is None else self.keyed.bypass or ""

    def numbered(self, sample: int) -> "CassetteCall":
        assert self.keyed is not None and self.query is not None
        keyed = self.keyed.numbered(sample, self.query.identity)
        return self._replace(key=keyed.key, keyed=keyed, sample=sample)

    def shown(self) -> dict[str, Any]:
        labels: dict[str, Any] = {"sample": self.sample if self.sample > 1 else 0}
        if self.keyed and self.query:
            hashed = {name: f"<{digest[:8]}>" for name, digest in self.keyed.context.unknown_headers.items()}
            labels["headers"] = self.query.headers | hashed
            labels |= {"namespace": self.keyed.scope.namespace, "end_user": self.keyed.user[:8]}
        return shown_request(self.route, self.api, self.query, labels)


class CallReader:
    """Derives keys with the pipeline's own reader, from requests stripped of all that varies by machine."""

    def __init__(self, options: PipelineOptions) -> None:
        self._reader = RequestReader(_NO_SECRET, replace(options, groups=()))

    def read(self, request: Request, provider: str) -> CassetteCall | None:
        """None for a call that is never recorded. Raises BadRequest."""
        contexts, api = self._reader.contexts, find_api(request.method, request.path, request.body)
        bare_request = replace(contexts.without_credentials(request), token_owner="")
        bare_request.path = (
            request.path.removeprefix("/v1") if request.path.startswith("/v1/") else request.path
        )
        route = f"{request.method} {provider} {bare_request.path}"
        if api is None:
            is_list = request.method == "GET" and is_model_list(request.path)
            key = derive_key("cassette", "", "", route, split_query(request.query_string)[0])
            return CassetteCall(route, key) if is_list else None
        context = contexts.of(bare_request, api)
        query = self._reader.parse(request, api, context)
        if (
            query is not None
            and api.is_json(request.body, context.headers)
            and (body := _without_secrets(query.body)) != query.body
        ):
            query = self._reader.parse(replace(request, body=dumps(body)), api, context)
        if query is None:
            return None
        keyed = self._reader.key(request, api, context, query, provider)
        if keyed.bypass in _NEVER_RECORDED:
            return None
        return CassetteCall(route, keyed.key, api, query, keyed, keyed.sample)

    def is_excluded(self, request: Request, call: CassetteCall, answer: Answer) -> bool:
        rules, query = self._reader.rules, call.query
        if not (rules.read_answers and query and call.api and call.keyed):
            return False
        text = all_text(answer, call.api.framing)
        return rules.exclude(query.body, query.model, request.path, call.keyed.scope.namespace, text)

    def secrets_in(self, request: Request) -> list[str]:
        return [bare(value) for _, value in self._reader.contexts.credentials(request)]


def recorded_answer(file: Path, call: CassetteCall) -> tuple[str, Answer]:
    """Why the file is for offline runs only, and its answer. Raises InputError."""
    replay = read_recording(file).replay
    asked = call._replace(query=call.query and replace(call.query, stream=replay.is_stream, form=replay.form))
    if (answer := answer_in(asked, replay.content_type, replay.data)) is None:
        raise damaged(file, "its reply is not a complete answer")
    return replay.offline_only, replace(answer, form=replay.form, echo=replay.echo)


def answer_in(call: CassetteCall, content_type: str, body: bytes) -> Answer | None:
    if call.api is None or call.query is None:
        return Answer(body=body, content_type=content_type, form=PLAIN) if body else None
    try:
        answer = call.api.read(call.query, content_type, body)
    except Exception:  # the reply still reaches the program
        return None
    if isinstance(answer, Answer):
        return answer
    # The provider ran a tool. The gateway would not store that, but an offline test needs it.
    is_complete = answer.reason is Reason.HOSTED_TOOL and call.offline_only
    return Answer(body=body, content_type=content_type, form=call.query.form) if is_complete else None


def _without_secrets(body: dict[str, Any]) -> dict[str, Any]:
    """Some APIs take a credential in the body. It must be in neither the file nor the key."""

    def blanked(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: blanked(item) for name, item in value.items()}
        if isinstance(value, list):
            return list(map(blanked, value))
        return "REDACTED" if isinstance(value, str) and value.startswith(MASKED) else value

    with_masks = masked(body, _NO_SECRET)
    return body if with_masks == body else dict(blanked(with_masks))
