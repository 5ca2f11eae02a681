"""Runs the gateway in this process or in several workers."""

import asyncio
import gc
import logging
import multiprocessing
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from multiprocessing.synchronize import Semaphore

from rehit.core.errors import ConfigError, RehitError
from rehit.gateway.assembly import check, running_gateway
from rehit.gateway.http.server import serving
from rehit.gateway.logs import configure_logging
from rehit.settings.gateway import Settings

log = logging.getLogger("rehit")

_EXIT_REFUSED = 2
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_SWITCH_SECONDS = 0.001  # the longest that a background thread's Python code holds up a hit


def serve(settings: Settings, on_ready: Callable[[str], None]) -> None:
    """Returns after SIGTERM or Ctrl-C, once the requests under way have finished."""
    check(settings)
    _ignore_hangups()
    with _bind(settings.host, settings.port) as listener:
        host, port = settings.host, listener.getsockname()[1]
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        if settings.workers == 1:
            _work(settings, listener, lambda: on_ready(url))
        else:
            _supervise(settings, listener, lambda: on_ready(url))


def _bind(host: str, port: int) -> socket.socket:
    """Binds early, so that a taken port is reported before a model loads. Listening starts later."""
    try:
        family, kind, protocol, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", "it is no host name")
        raise ConfigError(f"cannot listen on {host}:{port} ({cause}); see --host and --port") from None
    return listener


def _work(settings: Settings, listener: socket.socket, on_ready: Callable[[], None]) -> None:
    configure_logging(settings.log_format)
    _allow_many_connections()
    sys.setswitchinterval(_SWITCH_SECONDS)

    async def run() -> None:
        async with running_gateway(settings) as app:
            # Requests free their objects by reference count. So young collections are kept short, since
            # requests wait for them, and full ones are rare.
            gc.freeze()
            gc.set_threshold(2000, 5, 200)
            with suppress(asyncio.CancelledError):
                async with serving(app, listener):
                    stopped = _stop_requested()
                    on_ready()
                    await stopped.wait()

    if sys.platform == "win32":
        asyncio.run(run())
    else:
        import uvloop

        uvloop.run(run())


def _stop_requested() -> asyncio.Event:
    """Set by a stop signal or by the supervisor's death. A second Ctrl-C cancels the calling task."""
    loop, task, stopped = asyncio.get_running_loop(), asyncio.current_task(), asyncio.Event()
    received: set[int] = set()

    def stop(number: int, _: object = None) -> None:
        is_forced = number == signal.SIGINT and number in received
        received.add(number)
        if not loop.is_closed():
            loop.call_soon_threadsafe(task.cancel if task and is_forced else stopped.set)

    def stop_with(parent: BaseProcess) -> None:
        parent.join()
        stop(signal.SIGTERM)

    for number in _STOP_SIGNALS:
        signal.signal(number, stop)
    if parent := multiprocessing.parent_process():
        threading.Thread(target=stop_with, args=(parent,), daemon=True).start()
    return stopped


def _supervise(settings: Settings, listener: socket.socket, on_ready: Callable[[], None]) -> None:
    """Starts the workers, and replaces one that dies."""
    configure_logging(settings.log_format)
    settings.open_store().close()  # a wrong secret or key is reported once, here
    spawn = multiprocessing.get_context("spawn")
    ready = spawn.Semaphore(0)
    workers: list[BaseProcess] = []
    stopping = False

    def start_worker() -> None:
        worker = spawn.Process(target=_worker_main, args=(settings, listener, ready))
        worker.start()
        workers.append(worker)

    def stop(*_: object) -> None:
        nonlocal stopping
        stopping = True
        listener.close()
        for worker in workers:
            worker.terminate()

    for number in _STOP_SIGNALS:
        signal.signal(number, stop)
    for _ in range(settings.workers):
        start_worker()
    starting = settings.workers
    while workers:
        wait([worker.sentinel for worker in workers], timeout=0.02 if starting else None)
        while starting and ready.acquire(block=False):
            starting -= 1
            if not starting:
                on_ready()
        for worker in [worker for worker in workers if not worker.is_alive()]:
            workers.remove(worker)
            if stopping:
                continue
            if starting or worker.exitcode == _EXIT_REFUSED:
                stop()
                raise RehitError("a worker could not start")
            log.warning("Worker %s ended with status %s; starting another.", worker.pid, worker.exitcode)
            start_worker()


def _worker_main(settings: Settings, listener: socket.socket, ready: Semaphore) -> None:
    try:
        _work(settings, listener, ready.release)
    except RehitError as error:
        log.error("%s", error)
        sys.exit(_EXIT_REFUSED)


def _ignore_hangups() -> None:
    """Log rotation and closed terminals send SIGHUP, which would kill the gateway. Workers inherit this."""
    if hasattr(signal, "SIGHUP"):
        signal.signal(signal.SIGHUP, signal.SIG_IGN)


def _allow_many_connections() -> None:
    if os.name != "posix":
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 10_240 if hard == resource.RLIM_INFINITY else min(hard, 65_536)
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
