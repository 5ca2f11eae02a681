import pytest
import uvicorn

from rehit.core.errors import RehitError
from rehit.gateway.uvicorn_adapter import HttpToolsProtocol, Server


def server():
    return Server(app=print, begin=print, max_body_bytes=1000, on_ready=print)


def test_the_installed_uvicorn_gets_the_fast_path():
    assert issubclass(server().config.http, HttpToolsProtocol)


def test_a_changed_protocol_turns_the_fast_path_off_with_a_warning(monkeypatch, caplog):
    monkeypatch.delattr(HttpToolsProtocol, "on_response_complete")
    assert server().config.http == "httptools"
    assert "hits are slower" in caplog.text


def test_a_changed_server_is_refused(monkeypatch):
    monkeypatch.delattr(uvicorn.Server, "capture_signals")
    with pytest.raises(RehitError, match="does not work with uvicorn"):
        server()
