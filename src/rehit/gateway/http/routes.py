"""What the server asks of an application."""

from collections.abc import Callable
from typing import NamedTuple

from rehit.pipeline.exchange import Continuation, Reply, Request

Handler = Callable[[Request], Reply | Continuation]  # a reply that is given at once has its whole body


class Route(NamedTuple):
    """How to answer the requests that have one method, URL and set of headers."""

    handler: Handler
    max_held_bytes: int = 1 << 20  # a longer body reaches the handler as `rest`, while it still arrives


App = Callable[[Request], Route]  # sees a request before its body; a repeated head reuses the route
