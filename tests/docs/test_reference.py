"""The reference agrees with the code."""

import re
import tomllib

import pytest

from rehit.settings.gateway import Settings
from rehit.settings.sources import build, fields_of
from scripts import reference
from tests.docs.pages import ROOT


def test_the_generated_pages_are_current():
    for name, page in reference.pages().items():
        assert (reference.FOLDER / name).read_text(encoding="utf-8") == page, "run `make reference`"


@pytest.mark.parametrize(
    "field", [field for field in fields_of(Settings) if field.flag], ids=lambda f: f.name
)
def test_a_help_text_gives_the_real_default(field):
    actual = getattr(Settings(), field.name)
    stated = reference.split_default(field.flag.help.format(default=actual))[1]
    if actual:  # an empty default is worked out later, so the help describes it in words
        assert getattr(build(Settings, {field.name: stated}, {}, {}, ""), field.name) == actual
    elif field.type is bool:
        assert stated in ("", "off")


def test_every_variable_is_listed():
    source = "\n".join(file.read_text() for file in (ROOT / "src").rglob("*.py"))
    flags = {field.variable for field in fields_of(Settings) if field.flag}
    assert set(re.findall(r"\bREHIT_[A-Z_]+", source)) - flags == reference.OTHER_VARIABLES.keys()


def test_the_extras_are_those_of_the_package():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    first_cells = re.findall(r"(?m)^\|([^|]*)", (reference.FOLDER / "extras.md").read_text())
    assert sorted(re.findall(r"`(\w+)`", " ".join(first_cells))) == sorted(extras)
