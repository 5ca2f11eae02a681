"""Record once with `pytest --rehit-record`, and commit `cassettes/`. After that, `pytest` runs offline."""

import pytest
from summaries import summarise

REPORT = "The night train to Vienna left forty minutes late because of a signal fault, and arrived on time."


@pytest.mark.rehit
def test_a_summary_is_shorter_than_its_text():
    assert 0 < len(summarise(REPORT)) < len(REPORT)


@pytest.mark.rehit
def test_every_sample_is_one_line():
    assert all("\n" not in summarise(REPORT).strip() for _ in range(3))
