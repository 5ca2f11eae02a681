"""The working part of the pytest plugin. `pytest_rehit` loads it only where a test has the marker."""

import json
import os
import re
from collections.abc import Generator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pytest
from blake3 import blake3
from msgspec.structs import replace

from rehit.run.cassettes.cassette import Cassette
from rehit.run.cassettes.player import CassettePlayer
from rehit.run.gateway import PrivateGateway
from rehit.run.left_alone import dotenv_variables
from rehit.run.settings import for_a_run
from rehit.run.variables import placeholder_keys
from rehit.settings.cache import read_config
from rehit.settings.gateway import Settings
from rehit.settings.sources import build

# An xdist worker inherits its controller's variables, and must forward to where they first pointed.
_CHANGES = "PYTEST_REHIT_CHANGES"
_MAX_NAME_CHARS = 80
_CASSETTE = pytest.StashKey[Cassette]()
_HAS_PASSED = pytest.StashKey[bool]()

_Changes = dict[str, tuple[str | None, str]]  # each variable's value before and after


class CassetteSession:
    """Runs one private gateway for the whole session, and gives it each marked test's cassette in turn.

    The variables are set before any test module is imported, so clients made at import time use the gateway.
    While an unmarked test runs, the gateway passes requests on unchanged.
    """

    def __init__(self, root: Path, is_recording: bool) -> None:
        _undo(json.loads(os.environ.pop(_CHANGES, "{}")))
        path = os.environ.get("REHIT_CONFIG") or root / "rehit.toml"
        settings = build(
            Settings, {}, os.environ, read_config(path) if Path(path).is_file() else {}, str(path)
        )
        settings = replace(for_a_run(settings), offline=not is_recording)
        self._is_offline, self._player = settings.offline, CassettePlayer(settings.pipeline_options())
        self._stack = ExitStack()
        self._gateway = self._stack.enter_context(PrivateGateway(settings, self._player))
        self._urls: _Changes = {}
        self._keys: _Changes = {}
        self._test_changes: list[_Changes] = []
        self._notes: list[str] = []
        self._root, self._dotenv = root, dotenv_variables(root)
        self._point_for_session()

    def close(self) -> None:
        self._stack.close()
        _undo(self._urls | self._keys)
        os.environ.pop(_CHANGES, None)

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        """A conftest may have set a variable, and the module that is imported next may make a client."""
        if isinstance(collector, pytest.Module):
            self._point_for_session()

    def pytest_collection_finish(self) -> None:
        _undo(self._keys)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, Any, Any]:
        if item.get_closest_marker("rehit"):
            self._player.cassette = item.stash[_CASSETTE] = Cassette(_cassette_path(item), self._is_offline)
            self._point_for_test()
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: "pytest.FixtureDef[Any]") -> Generator[None, Any, Any]:
        """A fixture that tests share has its own cassette, since any of them may be the first to run."""
        if (cassette := self._player.cassette) is None:
            return (yield)
        if fixturedef.scope != "function":
            own = self._player.cassette = Cassette(_fixture_path(self._root, fixturedef), self._is_offline)
            own.refusals, own.problems = cassette.refusals, cassette.problems
        try:
            return (yield)
        finally:
            self._player.cassette = cassette
            self._point_for_test()  # the fixture may have set a variable

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None, Any, Any]:
        try:
            return (yield)
        finally:
            if _CASSETTE in item.stash:
                self._player.cassette = None
                while self._test_changes:
                    _undo(self._test_changes.pop())

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if (cassette := item.stash.get(_CASSETTE, None)) is None:
            return report
        refusals, cassette.refusals = cassette.refusals, []
        message = "\n".join([*dict.fromkeys(refusals), "To record it, run pytest with --rehit-record."])
        if refusals and report.failed:
            report.sections.append(("rehit", message))
        elif refusals:  # the code under test swallowed the error
            report.outcome, report.longrepr = "failed", message
        if report.when == "call":
            item.stash[_HAS_PASSED] = report.passed
        elif report.when == "teardown":
            unused = cassette.folder.unused() if item.stash.get(_HAS_PASSED, False) else []
            # Under xdist, a report's own attributes reach the controller.
            report.rehit_notes = [*cassette.problems, *(f"unused: {file}" for file in unused)]  # type: ignore[attr-defined]
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._notes += getattr(report, "rehit_notes", ())

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._notes:
            terminalreporter.section("rehit cassettes")
            terminalreporter.line("\n".join(self._notes))

    def _point_for_session(self) -> None:
        """A loader of .env keeps what is set here, so this goes by the file's URLs and keys too."""
        environment = self._dotenv | os.environ
        self._urls |= _apply(self._gateway.point(environment))
        self._keys |= _apply(placeholder_keys(environment) if self._is_offline else {})
        os.environ[_CHANGES] = json.dumps(self._urls | self._keys)

    def _point_for_test(self) -> None:
        keys = placeholder_keys(os.environ) if self._is_offline else {}
        self._test_changes.append(_apply(self._gateway.point(os.environ, self._is_offline) | keys))


def _apply(variables: dict[str, str]) -> _Changes:
    changes = {
        name: (os.environ.get(name), value)
        for name, value in variables.items()
        if os.environ.get(name) != value
    }
    os.environ.update(variables)
    return changes


def _undo(changes: _Changes) -> None:
    """A variable that something else has set meanwhile stays as it is."""
    for name, (before, after) in changes.items():
        if os.environ.get(name) == after:
            del os.environ[name]
            os.environ.update({} if before is None else {name: before})


def _fixture_path(root: Path, fixture: "pytest.FixtureDef[Any]") -> Path:
    """`cassettes/MODULE/fixture.NAME` beside the file that defines it, without MODULE for a conftest's."""
    location, *classes = fixture.baseid.split("::")
    path, name = root / location, ".".join(["fixture", *classes, fixture.argname])
    return (path.parent / "cassettes" / path.stem if path.is_file() else path / "cassettes") / name


def _cassette_path(item: pytest.Item) -> Path:
    """`cassettes/MODULE/TEST` beside the test's file. A hash keeps unusual names apart."""
    name = ".".join(node.name for node in item.listchain() if isinstance(node, pytest.Class) or node is item)
    plain = re.sub(r"[^A-Za-z0-9_.-]+", "-", name)[:_MAX_NAME_CHARS].strip("-.")
    suffix = "" if plain == name else f"-{blake3(name.encode(errors='replace')).hexdigest(4)}"
    return item.path.parent / "cassettes" / item.path.stem / (plain + suffix)
