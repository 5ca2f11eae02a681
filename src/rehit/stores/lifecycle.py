"""The one registry of what must happen when the process forks or exits."""

import atexit
import os
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol


class Exiting(Protocol):
    def before_exit(self) -> None: ...


Hook = Callable[[], None]

_SERVERLESS_VARIABLES = ("AWS_LAMBDA_FUNCTION_NAME", "FUNCTION_TARGET", "FUNCTIONS_WORKER_RUNTIME")

# By owner: its `before`, `parent` and `child` methods, unbound so that the owner can still be collected.
_fork_hooks: weakref.WeakKeyDictionary[object, dict[str, Any]] = weakref.WeakKeyDictionary()
_exiting: weakref.WeakSet[Exiting] = weakref.WeakSet()
_forking: list[tuple[object, dict[str, Any]]] = []
_lock = threading.RLock()


def on_fork(*, child: Hook, before: Hook | None = None, parent: Hook | None = None) -> None:
    """As `os.register_at_fork`, for bound methods of one object and only while that object lives.

    `before` takes the locks that guard what the child inherits. Only the forking thread exists in the child.
    """
    methods: dict[str, Any] = {"before": before, "parent": parent, "child": child}
    with _lock:
        _fork_hooks[methods["child"].__self__] = {when: m.__func__ for when, m in methods.items() if m}


def follow_exit(subject: Exiting) -> None:
    with _lock:
        _exiting.add(subject)
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing and multiprocessing.parent_process():  # such a process may skip `atexit`
        from multiprocessing.util import Finalize

        Finalize(None, _before_exit, exitpriority=0)


def finish_in_thread(action: Callable[[], None]) -> None:
    """Run `action` in a thread that the process waits for before it exits."""
    if not sys.is_finalizing():
        with suppress(RuntimeError):
            threading.Thread(target=action, name="rehit-store-closer", daemon=False).start()


def may_exit_abruptly() -> bool:
    """Whether this process may be killed without exit handlers, as pool workers and serverless ones are."""
    multiprocessing = sys.modules.get("multiprocessing")
    is_worker = bool(multiprocessing and multiprocessing.current_process().daemon)
    return is_worker or any(name in os.environ for name in _SERVERLESS_VARIABLES)


def _before_fork() -> None:
    _lock.acquire()
    _forking[:] = _fork_hooks.items()
    _run_fork_hooks("before")


def _after_fork(in_child: bool) -> None:
    global _lock
    _run_fork_hooks("child" if in_child else "parent")
    _forking.clear()
    if in_child:
        _lock = threading.RLock()
    else:
        _lock.release()


def _run_fork_hooks(when: str) -> None:
    for owner, hooks in _forking:
        if when in hooks:
            hooks[when](owner)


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
