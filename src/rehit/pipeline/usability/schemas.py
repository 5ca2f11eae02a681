"""Checks answers against their schemas, in a process that can be stopped.

A schema is the caller's, and a few lines of it can keep a validator busy for years or overflow its stack.
"""

import asyncio
import logging
import os
import subprocess
import sys
import threading
from pathlib import Path

from rehit.protocols.base import SchemaCheck
from rehit.protocols.json_text import dumps

log = logging.getLogger("rehit")

CHECK_SECONDS = 1.0
_START_SECONDS = 20.0
_WORKER = Path(__file__).with_name("schema_worker.py")


class SchemaValidator:
    """Runs one check at a time in a worker process, which starts on first use and ends with this process."""

    def __init__(self) -> None:
        self._worker: subprocess.Popen[bytes] | None = None
        self._can_start = not getattr(sys, "frozen", False)  # a frozen program would start itself again
        self._queue = asyncio.Lock()  # so that waiting checks hold no thread
        self._lock = threading.Lock()  # a cancelled check's thread may still be running

    async def all_fit(self, checks: list[SchemaCheck]) -> bool:
        """A check that outlasts its time is passed over, like a schema that cannot be read."""
        async with self._queue:
            return await asyncio.to_thread(self._ask, dumps([tuple(check) for check in checks]) + b"\n")

    def close(self) -> None:
        worker, self._worker = self._worker, None
        if worker is not None:
            worker.kill()
            worker.communicate()

    def _ask(self, line: bytes) -> bool:
        with self._lock:
            if self._can_start and (self._worker is None or self._worker.poll() is not None):
                self._start()
            if self._can_start:
                return self._exchange(line, CHECK_SECONDS) != b"n"
        from rehit.pipeline.usability.schema_worker import all_fit

        return all_fit(line)

    def _start(self) -> None:
        self.close()
        try:
            self._worker = subprocess.Popen(
                [sys.executable, "-P", _WORKER],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                start_new_session=True,  # Ctrl-C is for the program, which may still finish its requests
            )
            self._can_start = self._exchange(b"", _START_SECONDS) == b"ready"
        except OSError:
            self._can_start = False
        if not self._can_start:
            log.warning("No process could be started to check schemas, so the checks have no time limit.")

    def _exchange(self, line: bytes, seconds: float) -> bytes:
        """The worker's next line. Empty if the worker died, or was stopped for taking too long."""
        worker = self._worker
        assert worker is not None and worker.stdin is not None and worker.stdout is not None
        deadline = threading.Timer(seconds, worker.kill)
        deadline.daemon = True
        deadline.start()
        try:
            worker.stdin.write(line)
            worker.stdin.flush()
            reply = worker.stdout.readline().strip()
        except (OSError, ValueError):
            reply = b""
        finally:
            deadline.cancel()
        if not reply:
            worker.kill()
            worker.wait()
        return reply
