"""Answers plain hits inside uvicorn's parser callbacks, with one write and no task.

That is about twice as fast as going through ASGI. Every other request takes uvicorn's own path,
and carries what was begun here in its scope.
"""

from collections.abc import Callable

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from rehit.gateway.app import CONTINUATION
from rehit.pipeline.exchange import Continuation, Reply, Request

Begin = Callable[[Request], Reply | Continuation]

_MAX_BYTES = 1 << 18  # of a request that is held here


def protocol_for(begin: Begin, max_body_bytes: int) -> type[HttpToolsProtocol]:
    limit = min(_MAX_BYTES, max_body_bytes)

    class QuickHitProtocol(HttpToolsProtocol):
        _held: list[bytes] | None = None  # the body so far, while uvicorn has not been told of the request

        def on_headers_complete(self) -> None:
            if self._may_be_hit():
                self._held = []
            else:
                super().on_headers_complete()

        def on_body(self, body: bytes) -> None:
            if self._held is None:
                super().on_body(body)
            else:
                self._held.append(body)

        def on_message_complete(self) -> None:
            if self._held is not None:
                if self._answer(b"".join(self._held)):
                    self._held = None
                    return self.on_response_complete()
                self._hand_over()
            return super().on_message_complete()

        def shutdown(self) -> None:
            self._hand_over()
            super().shutdown()

        def _may_be_hit(self) -> bool:
            parser = self.parser
            if (self.cycle and not self.cycle.response_complete) or self.expect_100_continue:
                return False
            if parser.get_method() != b"POST" or parser.get_http_version() != "1.1":
                return False
            if not parser.should_keep_alive() or parser.should_upgrade():
                return False
            # The parser has refused a length that is no number, or that stands beside chunks.
            return any(name == b"content-length" and int(value) <= limit for name, value in self.headers)

        def _answer(self, body: bytes) -> bool:
            if self.flow.write_paused:
                return False
            path, _, query_string = self.url.decode("latin-1").partition("?")
            try:
                reply = begin(Request("POST", path, query_string, self.headers, body))
            except Exception:  # the parser would blame the client; the app meets it again, and logs it
                return False
            if not isinstance(reply, Reply):
                if path.startswith("/") and b"#" not in self.url:  # or uvicorn reads the URL differently
                    self.scope["state"][CONTINUATION] = reply
                return False
            assert isinstance(reply.body, bytes)
            head = b"\r\n".join(map(b": ".join, reply.headers))
            self.transport.write(
                b"HTTP/1.1 200 OK\r\n%b\r\ncontent-length: %d\r\n\r\n%b" % (head, len(reply.body), reply.body)
            )
            return True

        def _hand_over(self) -> None:
            held, self._held = self._held, None
            if held is not None:
                super().on_headers_complete()
                super().on_body(b"".join(held))

    return QuickHitProtocol
