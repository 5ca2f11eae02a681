"""Hits that are answered at once keep to HTTP like any other reply."""

import json
import re
import socket
import time

import pytest

from tests.support.gateway import chat_request, is_hit, text_of, wait_for


def raw(text, extra=""):
    body = json.dumps(chat_request(text))
    head = "POST /v1/chat/completions HTTP/1.1\r\nhost: x\r\nauthorization: Bearer sk-one\r\n"
    return f"{head}{extra}content-length: {len(body)}\r\n\r\n{body}".encode()


def connect(gateway):
    connection = socket.create_connection(("127.0.0.1", int(gateway.url.rpartition(":")[2])), timeout=60)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def answers_until_closed(connection):
    with connection.makefile("rb") as replies:
        return re.findall(r'"content": "answer (\d)"', replies.read().decode())


@pytest.mark.parametrize("piece", [37, 10_000])
def test_pipelined_hits_and_misses_keep_their_order_however_they_are_split(gateway, upstream, piece):
    gateway.ask("A")
    sent = b"".join(map(raw, "AABAC")) + raw("A", "connection: close\r\n")
    with connect(gateway) as connection:
        for start in range(0, len(sent), piece):
            connection.sendall(sent[start : start + piece])
            time.sleep(0.001)
        assert answers_until_closed(connection) == list("112131")


def test_a_request_that_is_still_arriving_at_sigterm_is_answered(start_gateway, provider):
    gateway = start_gateway("--upstream", provider.url)
    with connect(gateway) as connection, connect(gateway) as idle:
        connection.sendall(raw("A")[:-5])
        assert text_of(gateway.ask("A")) == "answer 1"
        gateway.process.terminate()
        assert idle.recv(1) == b""
        connection.sendall(raw("A")[-5:])
        assert answers_until_closed(connection) == ["1"]
    wait_for(lambda: gateway.process.poll() == 0)


def test_hits_from_disk_keep_to_every_rule(start_gateway, provider):
    with start_gateway("--upstream", provider.url) as gateway:
        for text in "ABCDE":
            gateway.ask(text)
    gateway = start_gateway("--upstream", provider.url, "--memory-size", 0)

    def after_a_hit(*arguments, **fields):
        assert is_hit(gateway.ask("A"))
        return gateway.ask(*arguments, **fields)

    assert text_of(after_a_hit("B")) == "answer 2"
    assert text_of(after_a_hit("C", stream=True)) == "answer 3"
    assert is_hit(after_a_hit("D", {"rehit-tags": "doc"}))
    assert gateway.purge(tag="doc") == 1
    assert not is_hit(after_a_hit("D"))
    assert not is_hit(after_a_hit("E", key="sk-two"))
    assert not is_hit(after_a_hit("E", {"cache-control": "no-cache"}))
    assert after_a_hit("E", {"rehit-ttl": "soon"}).status_code == 400
    assert gateway.stats()["hits"] == 10
