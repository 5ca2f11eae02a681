"""Carries stores through a fork and to the end of the process."""

import atexit
import os
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol


class Forkable(Protocol):
    def before_fork(self) -> None:
        """Take the locks that guard what the child inherits."""

    def after_fork(self, in_child: bool) -> None: ...


class Exiting(Protocol):
    def before_exit(self) -> None: ...


_SERVERLESS_VARIABLES = ("AWS_LAMBDA_FUNCTION_NAME", "FUNCTION_TARGET", "FUNCTIONS_WORKER_RUNTIME")

_forkables: weakref.WeakSet[Forkable] = weakref.WeakSet()
_exiting: weakref.WeakSet[Exiting] = weakref.WeakSet()
_forking: list[Forkable] = []
_lock = threading.RLock()


def follow_forks(subject: Forkable) -> None:
    with _lock:
        _forkables.add(subject)


def follow_exit(subject: Exiting) -> None:
    with _lock:
        _exiting.add(subject)
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing and multiprocessing.parent_process():  # such a process may skip `atexit`
        from multiprocessing.util import Finalize

        Finalize(None, _before_exit, exitpriority=0)


def finish_aside(action: Callable[[], None]) -> None:
    """Run `action` in a thread that the process waits for before it exits."""
    if not sys.is_finalizing():
        with suppress(RuntimeError):
            threading.Thread(target=action, name="rehit-store-closer", daemon=False).start()


def may_end_unannounced() -> bool:
    """Whether this is a pool's worker, killed when the pool is done, or a serverless function."""
    multiprocessing = sys.modules.get("multiprocessing")
    is_worker = bool(multiprocessing and multiprocessing.current_process().daemon)
    return is_worker or any(name in os.environ for name in _SERVERLESS_VARIABLES)


def _before_fork() -> None:
    _lock.acquire()
    _forking[:] = _forkables
    for subject in _forking:
        subject.before_fork()


def _after_fork(in_child: bool) -> None:
    global _lock
    while _forking:
        _forking.pop().after_fork(in_child)
    if in_child:
        _lock = threading.RLock()
    else:
        _lock.release()


def _before_exit() -> None:
    with _lock:
        subjects = list(_exiting)
    for subject in subjects:
        subject.before_exit()


atexit.register(_before_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=lambda: _after_fork(False),
        after_in_child=lambda: _after_fork(True),
    )
