"""The helper threads that run a compiled step together with the scheduler's thread."""

import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

import numpy as np

from rehit.engine.kernels.team import form_team


class Threads:
    def __init__(self, count: int) -> None:
        self.count = count
        self._num_begun = np.zeros(1, np.int64)
        self._inboxes: list[SimpleQueue[Any]] = [SimpleQueue() for _ in range(count - 1)]
        for inbox in self._inboxes:
            threading.Thread(target=_help, args=(inbox,), name="rehit-kernel", daemon=True).start()

    def run(self, function: Callable[..., Any], num_phases: int, *arguments: Any) -> None:
        """Call `function(team, *arguments)` on every thread. A helper that comes late finds nothing to do."""
        own, *others = form_team(self.count, num_phases, self._num_begun)
        for inbox, team in zip(self._inboxes, others, strict=True):
            inbox.put((function, team, arguments))
        function(own, *arguments)

    def close(self) -> None:
        for inbox in self._inboxes:
            inbox.put(None)


def _help(inbox: SimpleQueue[Any]) -> None:
    for function, team, arguments in iter(inbox.get, None):
        function(team, *arguments)
