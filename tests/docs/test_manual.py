"""What can be checked by reading the manual: links, settings, install commands, reasons and length."""

import re
import subprocess
import tomllib
from urllib.parse import unquote, urlsplit

import pytest

from rehit.core.reasons import Reason
from rehit.settings.gateway import Settings
from rehit.settings.sources import build
from tests.docs.pages import PAGES, ROOT, anchors_in, blocks_in, links_in, name_of

MAX_WORDS = 30_000
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]

each_page = pytest.mark.parametrize("page", PAGES, ids=name_of)


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=name_of)
def test_links_resolve(page):
    broken = []
    for link in links_in(page.read_text()):
        url = urlsplit(link)
        target = page.parent / unquote(url.path) if url.path else page
        if not url.scheme and not (
            target.exists() and (not url.fragment or url.fragment in anchors_in(target.read_text()))
        ):
            broken.append(link)
    assert not broken


@each_page
def test_no_block_escapes_the_tests_by_its_language(page):
    known = ("python", "sh", "toml", "text", "json", "yaml", "csv")
    assert not [
        (block.line, block.language) for block in blocks_in(page.read_text()) if block.language not in known
    ]


@each_page
def test_toml_blocks_are_valid_settings(page):
    for block in blocks_in(page.read_text()):
        if block.language == "toml" and "project" not in (table := tomllib.loads(block.text)):
            settings = build(Settings, {}, {}, table, f"{name_of(page)}:{block.line}")
            assert settings.store_options() and settings.pipeline_options() and settings.semantic_options()


@each_page
def test_install_commands_name_what_exists(page):
    text = page.read_text()
    extras = re.findall(r"(?:\brehit|['\" ]\.)\[([\w,-]+)\]", text)
    assert {extra for listed in extras for extra in listed.split(",")} <= EXTRAS.keys()
    shell = "\n".join(block.text for block in blocks_in(text) if block.language == "sh")
    targets = re.findall(r"(?m)^make ([\w-]+)", shell) + re.findall(r"`make ([\w-]+)", text)
    assert set(targets) <= set(re.findall(r"(?m)^([\w-]+):", (ROOT / "Makefile").read_text()))
    subprocess.run(["bash", "-n"], input=shell, text=True, check=True)


def test_every_reason_is_in_the_table():
    rows = re.findall(r"(?m)^\|.*", (ROOT / "docs/start/troubleshooting.md").read_text())
    listed = set(re.findall(r"`([\w-]+)`", "\n".join(rows)))
    assert not {reason.value for reason in Reason} - listed


def test_the_manual_is_short():
    assert sum(len(page.read_text().split()) for page in PAGES) <= MAX_WORDS
