import httpx2
import pytest

from rehit.protocols.base import Answer
from rehit.protocols.registry import api_named
from tests.protocols.support import stream

API = api_named("transcriptions")
SOUND = b"RIFF\r\n--\r\n\r\n\x00\xff"
DELTA = {"type": "transcript.text.delta", "delta": "Hi"}


def form(sound=SOUND, file_name="a.wav", **fields):
    request = httpx2.Request(
        "POST", "http://a", data={"model": "whisper"} | fields, files={"file": (file_name, sound)}
    )
    return request.read(), dict(request.headers)


def parse(**arguments):
    return API.parse(*form(**arguments))


def test_the_boundary_and_the_file_name_do_not_count():
    assert form()[0] != form()[0]
    assert parse().identity == parse(file_name="é; b.WAV").identity
    assert (parse().model, parse().bypass) == ("whisper", None)


def test_the_sound_and_every_field_count():
    changes = [{}, {"sound": SOUND + b"\r\n"}, {"file_name": "a.pcm"}, {"language": "de"}, {"stream": "true"}]
    changes += [{"response_format": "srt"}, {"names[]": ["a", "b"]}, {"names[]": ["b", "a"]}]
    assert len({parse(**change).identity for change in changes}) == len(changes)


def test_a_form_that_cannot_be_read_is_passed_on():
    body, headers = form()
    assert all(API.parse(body[:size], headers).bypass for size in range(len(body) - 2))
    assert API.parse(body.replace(b'name="model"', b"name*=a; name*0=b"), headers).bypass
    assert API.parse(body, {"content-type": "multipart/form-data; boundary*=a; boundary*0=b"}).bypass
    assert API.parse(b"{}", {"content-type": "application/json"}) is None


@pytest.mark.parametrize(
    ("response_format", "content_type", "body", "reason"),
    [
        ("json", "application/json", b'{"text":"Hi"}', None),
        ("json", "application/json", b'{"text":" "}', "empty"),
        ("json", "application/json", b'{"hello":1}', "malformed"),
        ("text", "text/plain", b"Hi\n", None),
        ("text", "application/json", b'{"error":"no"}', "error"),
        ("text", "text/html", b"<p>Sign in", "malformed"),
        ("vtt", "text/vtt", b"WEBVTT\n\n", "empty"),
        ("json", "text/event-stream", stream(DELTA), "cut"),
        ("json", "text/event-stream", stream(DELTA, {"type": "error"}), "error"),
        ("json", "text/event-stream", stream(DELTA, {"type": "transcript.text.done", "text": "Hi"}), None),
    ],
)
def test_replies(response_format, content_type, body, reason):
    query = parse(response_format=response_format)
    outcome = API.read(query, content_type, body)
    if reason:
        assert outcome.reason == reason
    else:
        assert isinstance(outcome, Answer) and API.render(query, outcome) == (content_type, body)


def test_a_form_that_servers_read_differently_is_passed_on():
    body, headers = form()
    boundary = body.partition(b"\r\n")[0]
    assert API.parse(b"text\r\n" + body, headers).bypass
    assert API.parse(body + b"text", headers).bypass
    assert API.parse(body + body, headers).bypass
    assert API.parse(body.replace(b"RIFF", b"RIFF\r\n" + boundary + b"x"), headers).bypass
