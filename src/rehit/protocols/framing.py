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

    @abstractmethod
    def events(self, body: bytes) -> Events:
        """The complete events in a stream. An event that was cut short is left out."""
