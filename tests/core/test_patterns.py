import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rehit.core.patterns import Pattern, multiline_pattern

EMAIL = r"[\w.+-]+@[\w-]+\.[\w.]+"
SOURCES = [
    EMAIL,
    r"\b\d{3}-\d\b",
    r"\bé\w*",
    r"^a: \S+$",
    r"(?i)É\s+\D",
    r"[^\W\d]+1",
    r"[]\s]a{,2}@",
    r"[a[]\d$",
    r"(?<=a)\d+",
    r"(a)\1",
    r"(?m)^1$",
    r"a.*?-|\d*",
]
TEXTS = st.lists(st.sampled_from([*"aaéÉ1٣@.-:[] \n\u00a0\x0b中\ud800", "a: ", "111-1"]), max_size=12).map(
    "".join
)


@pytest.mark.filterwarnings("ignore:Possible nested set")
@settings(max_examples=300, deadline=None, derandomize=True)
@given(TEXTS)
def test_patterns_match_as_pythons_do(text):
    for source, pattern in PATTERNS.items():
        assert pattern.is_in(text) == bool(re.search(source, text)), source
        assert multiline_pattern(source).removed_from(text) == re.sub(source, "", text, flags=re.M), source


PATTERNS = {source: Pattern(source) for source in SOURCES}


@pytest.mark.parametrize(
    ("source", "text"), [(EMAIL, "3f" * 500_000 + " é @ "), ("(a+)+b", "a" * 100_000)], ids=[1, 2]
)
def test_what_would_backtrack_for_hours_gets_its_true_result(source, text):
    assert not Pattern(source).is_in(text)
    assert multiline_pattern(source).removed_from(text + " ab@c.d") in (text + " ", text + " @c.d")


def test_a_pattern_that_needs_backtracking_is_stopped():
    with pytest.raises(TimeoutError):
        Pattern(r"(a|aa)+(?=b)").is_in("a" * 100)
