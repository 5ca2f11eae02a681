"""A gateway for one program: on loopback, in a thread, under a path that only that program is told."""

import asyncio
import os
import socket
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import AsyncExitStack
from typing import Self

from rehit.core.errors import RehitError
from rehit.core.units import format_size
from rehit.gateway.http.routes import Route
from rehit.gateway.http.server import Limits, serving
from rehit.pipeline.exchange import Continuation, Reply, Request
from rehit.pipeline.reply import replies
from rehit.protocols.base import BadRequest
from rehit.protocols.registry import find_api
from rehit.run.cassettes.player import CassettePlayer
from rehit.run.stored import StoredAnswers
from rehit.run.upstreams import Upstreams
from rehit.run.variables import UNUSED_URL, Target, bypassing_proxies, targets_in
from rehit.settings.gateway import Settings
from rehit.upstreams.services import service_root
from rehit.upstreams.signing import is_signed

_LIMITS = Limits(grace_seconds=2)  # the program has ended, so nobody waits for what is still under way


class PrivateGateway:
    """Stands in for every provider. `point` gives the variables that send a program's calls here.

    It answers from cassettes where `player` is given, and otherwise from the store.
    """

    def __init__(self, settings: Settings, player: CassettePlayer | None = None) -> None:
        self._settings, self._player = settings, player
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._secret = os.urandom(12).hex()  # it may sign with this user's AWS credentials
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}/{self._secret}"
        self._targets: list[Target] = []
        self._started: Future[None] = Future()
        self._thread = threading.Thread(target=self._run, name="rehit-gateway", daemon=True)

    def point(self, environment: Mapping[str, str], takes_all: bool = False) -> dict[str, str]:
        """The variables to set. Each one that does not point here yet is forwarded to where it does point.

        With `takes_all`, even a URL that cannot be forwarded to is replaced, so that no call gets past.
        """
        variables = bypassing_proxies(environment)
        for variable, target in targets_in(environment, self._settings.offline).items():
            if takes_all and not _is_usable(target):
                target = target._replace(url=UNUSED_URL + target.ending)
            if not target.url.startswith(self.url) and _is_usable(target):
                if target not in self._targets:
                    self._targets.append(target)
                variables[variable] = f"{self.url}/{self._targets.index(target)}{target.ending}"
        return variables

    def __enter__(self) -> Self:
        self._thread.start()
        self._started.result()
        return self

    def __exit__(self, *_: object) -> None:
        self._loop.call_soon_threadsafe(self._stopped.set)
        self._thread.join()

    def _run(self) -> None:
        try:
            asyncio.run(self._serve())
        except BaseException as error:
            if self._started.done():
                raise
            self._listener.close()
            self._started.set_exception(error)

    async def _serve(self) -> None:
        settings = self._settings
        self._loop, self._stopped = asyncio.get_running_loop(), asyncio.Event()
        async with AsyncExitStack() as stack:
            self._upstreams = Upstreams(settings.upstream_timeout)
            stack.push_async_callback(self._upstreams.aclose)
            answers = self._player or await StoredAnswers(settings, self._secret, stack).started()
            if self._player is not None:
                stack.push_async_callback(self._player.aclose)
            self.tally, self._answer = answers.tally, answers.answer
            async with serving(self._route, self._listener, _LIMITS):
                self._started.set_result(None)
                await self._stopped.wait()

    def _route(self, head: Request) -> Route:
        is_cached = find_api(head.method, head.path) is not None
        return Route(self._handle, self._settings.max_body) if is_cached else Route(self._handle)

    def _handle(self, request: Request) -> Reply | Continuation:
        if (target := self._target_of(request)) is None:
            return replies.refusal(None, 404, "This gateway is private to one program.")
        self.tally.num_calls += 1
        if request.rest is not None and (api := find_api(request.method, request.path)):
            return replies.refusal(
                api, 413, f"The request is over {format_size(self._settings.max_body)} (--max-body)."
            )
        try:
            return self._answer(request, self._upstreams.destination(target, request))
        except BadRequest as error:
            return replies.refusal(find_api(request.method, request.path), error.status, str(error))

    def _target_of(self, request: Request) -> Target | None:
        """Also takes the gateway's own part off the request's path."""
        if request.path.startswith("/upload/") and "upload_id=" in request.query_string:
            # Google's SDK sends a file to the base URL's host alone. The upload's id is its own secret.
            uploads_to = (target for target in reversed(self._targets) if target.provider == "gemini")
            return None if is_signed(request) else next(uploads_to, None)
        secret, name, path = [*request.path[1:].split("/", 2), "", ""][:3]
        number = name.partition(".")[0]
        if secret != self._secret or number not in map(str, range(len(self._targets))):
            return None
        request.path = f"/{path}"
        return self._targets[int(number)]


def _is_usable(target: Target) -> bool:
    """A value that is no plain URL, as one with a password, is left for the program to use as it is."""
    try:
        return "$" not in target.url and bool(service_root(target.url.replace("{region}", "region")))
    except RehitError:
        return False
