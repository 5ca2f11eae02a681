from hypothesis import given
from hypothesis import strategies as st

from rehit.core.keys import derive_key, fingerprint
from rehit.pipeline.exchange import Request
from rehit.pipeline.options import PipelineOptions
from rehit.pipeline.request.reader import RequestReader
from rehit.protocols.registry import find_api

# A tiny alphabet, so that lists which differ only in where they are cut turn up often.
parts = st.lists(st.text("a:\0", max_size=3), min_size=3, max_size=5)


@given(parts, parts)
def test_keys_are_equal_only_for_equal_parts(one, other):
    assert (derive_key(*one) == derive_key(*other)) == (one == other)


@given(st.text(min_size=2), st.data())
def test_moving_a_cut_changes_the_key(text, data):
    one, other = data.draw(st.lists(st.integers(0, len(text)), min_size=2, max_size=2, unique=True))
    assert derive_key("answer", text[:one], text[one:]) != derive_key("answer", text[:other], text[other:])


def test_a_fingerprint_depends_on_the_secret():
    assert fingerprint(b"1" * 32, "tenant", "sk") != fingerprint(b"2" * 32, "tenant", "sk")


def test_the_key_of_a_request_stays_as_released():
    """Stored entries are found by it, so a change here needs a new key version and a migration."""
    body = b'{"model": "m", "messages": [{"role": "user", "content": "Hi"}], "temperature": 0.5}'
    request = Request("POST", "/v1/chat/completions", "", [(b"authorization", b"Bearer sk-one")], body)
    api = find_api(request.method, request.path)
    reader, request = RequestReader(bytes(32), PipelineOptions()), request
    context = reader.contexts.of(request, api)
    key = reader.key(request, api, context, api.parse(body, {}), "https://api.openai.com").key
    assert key == "932f7ae8b69b7058b93614d2abcff4205c26cbf1"
