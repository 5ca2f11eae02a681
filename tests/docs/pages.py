"""The pages of the manual, and the code blocks, links and headings in each."""

import re
from collections import Counter
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]

_MARKDOWN = MarkdownIt("commonmark").enable("table")


class Block(NamedTuple):
    language: str
    line: int
    text: str

    @property
    def file_name(self):
        """The file that the block's first line names, as in `# rehit.toml` or `# app.py`."""
        named = re.match(r"# ([\w./-]+\.(?:py|toml))\s*\n", self.text)
        return named[1] if named and self.language in ("python", "toml") else None


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def blocks_in(text):
    fences = (token for token in _MARKDOWN.parse(text) if token.type == "fence")
    return [Block(fence.info.strip(), fence.map[0] + 1, fence.content) for fence in fences]


def links_in(text):
    inline = (child for token in _MARKDOWN.parse(text) for child in token.children or ())
    return [
        token.attrs.get("href") or token.attrs["src"]
        for token in inline
        if token.tag in ("a", "img") and token.attrs
    ]


def anchors_in(text):
    """The anchors that GitHub gives to the headings."""
    tokens = _MARKDOWN.parse(text)
    counts = Counter(
        re.sub(r"[^\w -]", "", "".join(child.content for child in title.children).lower()).replace(" ", "-")
        for opening, title in pairwise(tokens)
        if opening.type == "heading_open"
    )
    return {
        f"{slug}-{number}" if number else slug for slug, count in counts.items() for number in range(count)
    }
