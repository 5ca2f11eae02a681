"""A cap on the memory that requests take before they have wholly arrived."""

from typing import Protocol

_SMALL_BYTES = 64 * 1024  # a request that holds no more than this never waits for large ones
_PROGRESS_BYTES = 64 * 1024  # a sender that adds less than this between two checks has stalled


class Sender(Protocol):
    def pause_reading(self) -> None: ...

    def resume_reading(self) -> None: ...

    def refuse(self, status: int, message: str) -> None:
        """Ends the request, and releases it."""


class HalfSent:
    """Counts the bytes of unfinished requests, over all connections.

    Over the cap, only small requests and the oldest are read on, so a burst of uploads is slowed and none
    fails. Senders that have stalled are then refused, to make room.
    """

    def __init__(self, max_bytes: int) -> None:
        self.held: dict[Sender, int] = {}  # oldest first
        self._max_bytes = max_bytes
        self._total = 0
        self._paused: set[Sender] = set()
        self._held_at_last_check: dict[Sender, int] = {}

    def hold(self, sender: Sender, num_bytes: int) -> None:
        """`num_bytes` is all that the sender's request holds now."""
        self._total += num_bytes - self.held.get(sender, 0)
        self.held[sender] = num_bytes
        if self._total > self._max_bytes and num_bytes > _SMALL_BYTES and sender is not next(iter(self.held)):
            self._paused.add(sender)
            sender.pause_reading()

    def release(self, sender: Sender) -> None:
        self._total -= self.held.pop(sender, 0)
        self._held_at_last_check.pop(sender, None)
        if self._paused:
            has_room = self._total <= self._max_bytes
            for paused in self._paused & (self._paused if has_room else {sender, next(iter(self.held))}):
                self._paused.remove(paused)
                paused.resume_reading()

    def refuse_stalled(self) -> None:
        """Called about once a second."""
        reading = {sender: held for sender, held in self.held.items() if sender not in self._paused}
        earlier, self._held_at_last_check = self._held_at_last_check, {}
        if self._total > self._max_bytes:
            self._held_at_last_check = reading.copy()
            for sender in reading.keys() & earlier.keys():
                if reading[sender] - earlier[sender] < _PROGRESS_BYTES:
                    sender.refuse(408, "The request has stalled, and the gateway needs its memory.")
