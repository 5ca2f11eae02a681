"""Runs a command so that its terminal, signals and exit status are as if nothing stood in between."""

import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NoReturn


def _signals(*names: str) -> list[signal.Signals]:
    return [getattr(signal, name) for name in names if hasattr(signal, name)]


_FROM_KEYBOARD = _signals("SIGINT", "SIGQUIT")
_FORWARDED = [*_FROM_KEYBOARD, *_signals("SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")]
_REPEATED = _signals("SIGINT", "SIGTERM", "SIGHUP", "SIGKILL")  # the others would leave a core file of rehit


def run_child(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """Returns the exit status, or minus the signal that ended the command. Raises OSError."""
    early: list[int] = []
    child: subprocess.Popen[bytes] | None = None

    def forward(number: int, _: object) -> None:
        if child is None:
            early.append(number)
        elif not (number in _FROM_KEYBOARD and _is_in_foreground()):  # the terminal has told the child too
            child.send_signal(number)

    for number in _FORWARDED:
        if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup, which the child should inherit
            signal.signal(number, forward)
    child = subprocess.Popen(command, env=environment, close_fds=False)
    for received in early:
        child.send_signal(received)
    return child.wait()


def exit_like(status: int) -> NoReturn:
    """A shell stops its loop only for a command that really died of Ctrl-C, so rehit dies the same way."""
    if -status in _REPEATED:
        sys.stderr.flush()
        with suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    sys.exit(128 - status if status < 0 else status)


def _is_in_foreground() -> bool:
    try:
        with open(os.ctermid(), "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
    except AttributeError:  # Windows sends Ctrl-C to every process of a console
        return True
