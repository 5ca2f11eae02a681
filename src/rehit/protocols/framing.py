"""How the bytes of a stream divide into events."""

from abc import ABC, abstractmethod
from typing import ClassVar

Events = list[tuple[bytes, bytes]]  # each event's name, which may be empty, and its data


class Framing(ABC):
    """A wire format for streams, such as server-sent events. It knows nothing of what the events mean."""

    content_type: ClassVar[str]

    def is_stream(self, content_type: str) -> bool:
        """Whether a reply's content type announces a stream in this format."""
        return content_type.lower().startswith(self.content_type.partition(";")[0])

    def could_be_stream(self, body: bytes) -> bool:
        """False if the body is clearly a plain reply, whatever its content type says."""
        return True

    def ends_cleanly(self, body: bytes) -> bool:
        """False if a stream stops in the middle of an event."""
        return True

    @abstractmethod
    def events(self, body: bytes) -> Events:
        """The complete events in a stream. An event that was cut short is left out."""


class StreamFilter(ABC):
    """Takes the usage out of a stream as it passes, where rehit asked for it and the client did not."""

    withheld: str = ""  # the usage, as JSON

    @abstractmethod
    def feed(self, chunk: bytes) -> bytes:
        """What to pass on. An event is held until it is complete."""

    @abstractmethod
    def flush(self) -> bytes:
        """What is still held when the stream ends."""

    @abstractmethod
    def is_refusal(self, error_body: bytes) -> bool:
        """Whether an error is about the request for usage, so that the client's own request may succeed."""
