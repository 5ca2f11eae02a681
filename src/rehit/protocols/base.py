"""What the pipeline asks of a wire API."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import msgspec

from rehit.core.errors import InputError
from rehit.core.prices import Usage

MAX_DEPTH = 200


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


class Answer(msgspec.Struct, kw_only=True):
    """A complete and successful reply, as it was received."""

    body: bytes
    content_type: str
    form: str  # a query of this form gets `body` byte for byte
    usage: Usage | None = None
    version: str = ""  # the model that the reply says it came from


class Unfit(msgspec.Struct):
    """A reply that must not be stored."""

    reason: str  # one token, such as error, empty or unfinished
    usage: Usage | None = None


class Api(ABC):
    name: ClassVar[str]  # in keys and stored entries, so it never changes
    layer: ClassVar[str]

    @abstractmethod
    def parse(self, body: bytes, headers: Mapping[str, str]) -> Query | None:
        """None if the body has another API's shape. Header names are lower case. Raises BadRequest."""

    @abstractmethod
    def read(self, query: Query, content_type: str, body: bytes) -> Answer | Unfit:
        """Judge the whole body of a 200 reply. Never raises."""

    @abstractmethod
    def render(self, query: Query, answer: Answer) -> tuple[str, bytes] | None:
        """The content type and body that answer the query; None if something would be lost."""

    @abstractmethod
    def error_body(self, status: int, message: str) -> bytes:
        """An error as this API's provider would send it."""
