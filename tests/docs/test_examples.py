"""Runs every example of the manual.

`pytest tests/docs -k gateway/run.md` checks one page, and `-s` shows what its examples print.
"""

import pytest

from tests.docs.pages import PAGES, blocks_in, name_of
from tests.docs.runner import ExampleFailed, is_run, run_examples


@pytest.mark.parametrize(
    "page", [page for page in PAGES if any(map(is_run, blocks_in(page.read_text())))], ids=name_of
)
def test_the_examples_run(page, tmp_path):
    try:
        print(run_examples(blocks_in(page.read_text()), tmp_path))
    except ExampleFailed as failure:
        raise pytest.fail.Exception(f"{name_of(page)}: {failure}", pytrace=False) from None
