"""What the pipeline asks of a wire API."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Final

import msgspec

from rehit.core.errors import InputError
from rehit.core.prices import Usage
from rehit.protocols.ignore import IgnoreRule

MAX_DEPTH = 200

JSON_TYPE: Final = "application/json"
STREAM_TYPE: Final = "text/event-stream; charset=utf-8"

# Forms are stored with entries, so their names never change.
PLAIN: Final = "json"
STREAM: Final = "stream"

# Request headers that choose a version, a feature or a model.
ANSWER_HEADERS: Final = ("anthropic-beta", "anthropic-version", "azureml-model-deployment", "openai-beta")


class BadRequest(InputError):
    """The gateway refuses the request itself, in the provider's error shape."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


class Query(msgspec.Struct, kw_only=True):
    """A parsed request."""

    body: dict[str, Any]  # never changed after parsing
    model: str  # empty where the path names it
    identity: bytes  # canonical form of all in the body and headers that changes the answer
    form: str  # the shape of reply that is wanted; requests that differ only here share a key
    stream: bool = False
    bypass: str = ""  # why this request must not be cached, as one token
    canonical: dict[str, Any] = {}  # the fields behind `identity`, in its order
    headers: dict[str, str] = {}  # the headers behind `identity`


class Answer(msgspec.Struct, kw_only=True):
    """A complete and successful reply, as it was received."""

    body: bytes
    content_type: str
    form: str  # a query of this form gets `body` byte for byte
    usage: Usage | None = None
    version: str = ""  # the model that the reply says it came from


class Unfit(msgspec.Struct):
    """A reply that must not be stored.

    The reason is `error`, `empty`, `unfinished`, `malformed`, `hosted-tool` or `cut`. Only `cut` needs the
    client to be told: the stream broke off with neither an ending nor an error of its own.
    """

    reason: str
    usage: Usage | None = None


class Api(ABC):
    name: ClassVar[str]  # in keys and stored entries, so it never changes
    layer: ClassVar[str]
    header_names: ClassVar[tuple[str, ...]] = (*ANSWER_HEADERS, "content-encoding")  # all that `parse` reads

    @abstractmethod
    def parse(
        self, body: bytes, headers: Mapping[str, str], ignore: Sequence[IgnoreRule] = ()
    ) -> Query | None:
        """None if the body has another API's shape. Raises BadRequest.

        Header names are lower case, and the values of a repeated header are joined by commas.
        """

    @abstractmethod
    def read(self, query: Query, content_type: str, body: bytes) -> Answer | Unfit:
        """Judge the whole body of a 200 reply. Never raises."""

    @abstractmethod
    def render(self, query: Query, answer: Answer) -> tuple[str, bytes] | None:
        """The content type and body that answer the query; None if something would be lost. Never raises."""

    @abstractmethod
    def error_body(self, status: int, message: str) -> bytes:
        """An error as this API's provider would send it."""

    def is_ending(self, tail: bytes) -> bool:
        """Whether the last 64 KB of a stream so far hold its final event."""
        return False

    def reply_headers(self, content_type: str, body: bytes) -> list[tuple[bytes, bytes]]:
        """Headers, besides the content type, without which a client cannot read this answer."""
        return []
