"""`Api`: all that the rest of rehit may know about a wire API."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import Any, ClassVar, Final, NamedTuple
from urllib.parse import unquote

import msgspec

from rehit.core.errors import InputError
from rehit.core.prices import Usage
from rehit.core.reasons import Reason
from rehit.protocols.framing import Framing, StreamFilter
from rehit.protocols.ignore import IgnoreRule

MAX_DEPTH = 200

JSON_TYPE: Final = "application/json"

# Forms are stored with entries, so their names never change.
PLAIN: Final = "json"
STREAM: Final = "stream"

# Request headers that choose a version, a feature or a model.
ANSWER_HEADERS: Final = ("anthropic-beta", "anthropic-version", "azureml-model-deployment", "openai-beta")

PATH_NAME: Final = r"[\w:@-][\w.:@-]*"  # one segment of a path, and never `..`
PATH_PREFIX: Final = rf"(/api|/openai|/anthropic)?(/v1|/deployments/{PATH_NAME})?"

# In an answer's own text, the quotes would be escaped. The last is the header of a binary frame.
_ERROR_EVENT = re.compile(rb'"error" *: *[{"]|"type" *: *"error"|:exception-type')


class BadRequest(InputError):
    """The gateway refuses the request itself, in the provider's error shape."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


class ParsedRequest(msgspec.Struct, kw_only=True):
    """A request as its API has read it: what counts in the key, and what form of reply it wants."""

    body: dict[str, Any]  # never changed after parsing
    model: str  # from the body, or else from the path
    identity: bytes  # canonical form of all in the body and headers that changes the answer
    form: str  # the shape of reply that is wanted; requests that differ only here share a key
    stream: bool = False
    bypass: Reason | None = None  # why this request must not be cached
    canonical: dict[str, Any] = {}  # the fields behind `identity`, in its order
    headers: dict[str, str] = {}  # the headers behind `identity`
    echo: str = ""  # a hash of the fields that the reply repeats and the key leaves out; empty without any


class Answer(msgspec.Struct, kw_only=True):
    """A complete and successful reply, as it was received."""

    body: bytes
    content_type: str
    form: str  # a query of this form gets `body` byte for byte
    usage: Usage | None = None
    version: str = ""  # the model that the reply says it came from
    echo: str | None = ""  # that of the request which it answered; None where that is not known
    withheld: str = ""  # as JSON, the usage that was taken out of a stream whose client did not ask for it
    is_checked: bool = False  # it was found usable before it was stored
    reply: dict[str, Any] | None = None  # the plain reply, kept from reading it; never stored


class Unstorable(msgspec.Struct):
    """A reply that must not be stored.

    `Reason.CUT` means that a stream broke off without a final event or an error, so the client must be told.
    """

    reason: Reason
    usage: Usage | None = None


class SchemaCheck(NamedTuple):
    """A part of an answer, and the JSON Schema that it must fit."""

    schema: Any
    value: Any


class Resemblance(IntEnum):
    """How much a body without a path looks like a request to one API."""

    NONE = 0
    SHAPE = 1  # it has the API's main field, as requests to other APIs may
    DISTINCT = 2  # it has something that sets the API apart


class Api(ABC):
    """One wire API, such as chat completions: its routes, its fields, its replies and its errors.

    Code outside this package calls these methods, and never asks which API it has. Instances hold no state.
    """

    name: ClassVar[str]  # in keys and stored entries, so it never changes
    layer: ClassVar[str]
    framing: ClassVar[Framing | None] = None  # None if replies are never streams

    route: ClassVar[str]  # how the path ends
    route_pattern: ClassVar[str] = ""  # a regular expression, where the path can also end in other ways
    version_prefix: ClassVar[str] = "/v1"
    prefix_pattern: ClassVar[str] = PATH_PREFIX  # all that providers put in front of the route
    model_in_path: ClassVar[re.Pattern[str] | None] = None  # its first group is the model's name

    header_names: ClassVar[tuple[str, ...]] = (*ANSWER_HEADERS, "content-encoding")  # all that `parse` reads
    key_header: ClassVar[str] = "authorization"  # where the provider expects an API key
    required_headers: ClassVar[tuple[tuple[str, str], ...]] = ()  # with the values that rehit itself sends

    prompt_field: ClassVar[str] = "input"  # holds the turns, the prompt or the inputs
    system_field: ClassVar[str] = ""  # holds the system prompt, where that is not a turn
    end_user_fields: ClassVar[tuple[str, ...]] = ()  # dots lead into objects
    echo_fields: ClassVar[tuple[str, ...]] = ()  # not in the key, and yet repeated in the reply
    batch_fields: ClassVar[frozenset[str]] = frozenset()  # mark a row of a batch file that gives no URL

    @property
    def usual_path(self) -> str:
        return self.version_prefix + self.route

    def serves(self, path: str) -> bool:
        """Whether the path is this API's under any prefix. It has no query string or final slash."""
        return (
            bool(re.search(f"{self.route_pattern}$", path))
            if self.route_pattern
            else path.endswith(self.route)
        )

    def fits(self, body: bytes) -> bool:
        """Where several APIs share a route, whether an unparsed body looks like this one's."""
        return True

    def is_provider_route(self, path: str) -> bool:
        """Like `serves`, but only under a prefix that providers use. This guards the gateway's own key."""
        pattern = self.prefix_pattern + (self.route_pattern or re.escape(self.route))
        return self.serves(path) and re.fullmatch(pattern, path) is not None

    def plain_target(self, path: str, query_string: str) -> tuple[str, str]:
        """Where the same request goes when it asks for no stream. Keys use this, so both forms share one."""
        return path, query_string

    def with_model(self, path: str, model: str) -> str:
        """The path of a plain request to another model, where the body does not name the model."""
        return path

    def model_in(self, path: str) -> str:
        match = self.model_in_path and self.model_in_path.search(path)
        return unquote(match[1]) if match else ""

    def recognises(self, body: dict[str, Any]) -> Resemblance:
        """Whether a logged body that has no path is a request to this API."""
        return Resemblance.NONE

    def parse(
        self,
        body: bytes,
        headers: Mapping[str, str],
        ignore: Sequence[IgnoreRule] = (),
        path: str = "",
        query_string: str = "",
    ) -> ParsedRequest | None:
        """None if the body has another API's shape. Raises BadRequest.

        Header names are lower case, and the values of a repeated header are joined by commas.
        """
        query = self._parse(body, headers, ignore, path)
        if query is not None and not query.model:
            query.model = self.model_in(path)
        return query

    @abstractmethod
    def _parse(
        self, body: bytes, headers: Mapping[str, str], ignore: Sequence[IgnoreRule], path: str
    ) -> ParsedRequest | None: ...

    def model_list_path(self, path: str) -> str:
        """Where the server that answers at `path` lists its models, if it does. This proves a credential."""
        root = path.removesuffix("/").removesuffix(self.route)
        return f"{root}/models" if root.endswith("/v1") else ""

    def end_users(self, fields: dict[str, Any]) -> list[str]:
        """The names that a request's fields give to the person on whose behalf the caller asks."""
        values = (field_at(fields, name) for name in self.end_user_fields if name.partition(".")[0] in fields)
        return [str(value) for value in values if value not in (None, "")]

    def asks_for_sample(self, query: ParsedRequest, by_default: bool) -> bool:
        """Whether the caller wants a new random answer. `by_default` holds where it names no temperature."""
        return False

    def has_remote_content(self, query: ParsedRequest) -> bool:
        """Whether the request gives content by a URL, behind which it can change."""
        return False

    def schema_checks(self, query: ParsedRequest, answer: Answer) -> list[SchemaCheck] | None:
        """None if the caller cannot use the answer. Otherwise it can, if these pass. Never raises."""
        return []

    def is_json(self, body: bytes, headers: Mapping[str, str]) -> bool:
        """Whether a request's body is one JSON object, so that `ParsedRequest.body` can stand in for it."""
        return body.lstrip()[:1] == b"{"

    @abstractmethod
    def read(self, query: ParsedRequest, content_type: str, body: bytes) -> Answer | Unstorable:
        """Judge the whole body of a 200 reply. Never raises."""

    @abstractmethod
    def render(self, query: ParsedRequest, answer: Answer) -> tuple[str, bytes] | None:
        """The content type and body that answer the query; None if something would be lost. Never raises."""

    @abstractmethod
    def error_body(self, status: int, message: str) -> bytes:
        """An error as this API's provider would send it."""

    def usage(self, counts: Any) -> Usage | None:
        """Reads the object in which a reply gives its token counts."""
        return None

    def usage_request(
        self, query: ParsedRequest, service: str, query_string: str, is_known_to_comply: bool
    ) -> tuple[dict[str, Any], StreamFilter] | None:
        """A body that also asks for a stream's usage, and the filter for its reply. None if unsafe."""
        return None

    def is_stream(self, content_type: str) -> bool:
        return self.framing is not None and self.framing.is_stream(content_type)

    def is_relayed(self, query: ParsedRequest, content_type: str) -> bool:
        """Whether a 200 reply must reach the caller piece by piece, as it arrives."""
        return self.is_stream(content_type)

    def expiry(self, answer: Answer, now: float) -> float:
        """When something that a new answer refers to, such as a signed URL, stops working."""
        return math.inf

    def is_ending(self, tail: bytes) -> bool:
        """Whether the last 64 KB of a stream so far hold its final event."""
        return False

    def reports_failure(self, tail: bytes) -> bool:
        """Whether the last 64 KB of a stream so far seem to hold an error event."""
        return _ERROR_EVENT.search(tail) is not None

    def reply_headers(self, content_type: str, body: bytes) -> list[tuple[bytes, bytes]]:
        """Headers, besides the content type, without which a client cannot read this answer."""
        return []

    def stored_reply_id(self, first_bytes: bytes) -> str:
        """The id under which the server keeps the reply that begins with these bytes, if it keeps one."""
        return ""

    def stored_reply_in(self, path: str) -> str:
        """The id of a kept reply, if the path is one that fetches, cancels or deletes it."""
        return ""

    def continued_reply(self, query: ParsedRequest) -> str:
        """The id of the kept reply that the request continues, if any."""
        return ""

    def sequence_id(self, query: ParsedRequest) -> object:
        """What names the server-side session that the request belongs to, if any."""
        return None


def field_at(fields: Any, path: str) -> Any:
    """The value at a dotted path, or None."""
    for name in path.split("."):
        fields = fields.get(name) if isinstance(fields, dict) else None
    return fields


def is_random(temperature: Any, seed: Any, by_default: bool) -> bool:
    """Whether these settings ask for a new sample. To several servers, a negative seed means a random one."""
    try:
        is_seeded = seed is not None and float(seed) >= 0
        return not is_seeded and (by_default if temperature is None else float(temperature) > 0)
    except (TypeError, ValueError, OverflowError):
        return True
