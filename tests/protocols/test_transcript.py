import pytest
from hypothesis import given
from hypothesis import strategies as st

from rehit.protocols.transcript import Part, message_of

NAMES = st.sampled_from(
    [
        "role",
        "type",
        "content",
        "text",
        "tool_calls",
        "function",
        "images",
        "source",
        "data",
        "toolResult",
        "name",
        "output",
        "summary",
        "image_url",
        "image",
        "tool",
        "tool_use",
        "reasoning",
        "document",
    ]
)
VALUES = st.recursive(
    st.none() | st.integers() | NAMES, lambda inner: st.lists(inner) | st.dictionaries(NAMES, inner)
)


@given(VALUES)
def test_a_turn_of_any_shape_is_read_as_text(turn):
    message = message_of(turn)
    assert all(type(field) is str for part in message.parts for field in (message.role, *part))


@pytest.mark.parametrize(
    ("block", "part"),
    [
        (
            {"type": "input_audio", "input_audio": {"data": "A" * 4000, "format": "wav"}},
            ("attachment", "wav, 3 KB"),
        ),
        (
            {"type": "file", "file": {"filename": "a.pdf", "file_data": "data:application/pdf;base64,AAAA"}},
            ("attachment", "application/pdf, 3 B", "a.pdf"),
        ),
        ({"type": "input_file", "file_id": "file-1"}, ("attachment", "file", "file-1")),
        ({"type": "document", "source": {"type": "text", "data": "Terms"}}, ("data", "Terms")),
        ({"type": "thinking", "thinking": "Hm.", "signature": "s"}, ("thought", "Hm.")),
        ({"type": "redacted_thinking", "data": "AAAA"}, ("thought", "(hidden)")),
        (
            {"type": "new", "blob": "A" * 600},
            ("data", f'{{\n  "type": "new",\n  "blob": "{"A" * 16}… (600 characters)"\n}}'),
        ),
    ],
)
def test_blocks_show_what_they_hold_and_never_their_base64(block, part):
    assert message_of({"role": "user", "content": [block]}).parts == [Part(*part)]
