"""rehit's pytest plugin: `@pytest.mark.rehit` gives a test a cassette, and `--rehit-record` records it.

Every pytest run loads this module, so it stands outside the package and imports rehit only for the marker.
"""

import ast
import os
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

import pytest

_SESSION = "rehit-cassettes"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--rehit-record", action="store_true", help="let tests marked rehit call the upstream, and record"
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "rehit: answer this test's model calls from its cassette, offline")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """A conftest may import the code under test, and that may make its client at once."""
    if any(map(_has_marker, _test_files(early_config))):
        _start(early_config, early_config.known_args_namespace.rehit_record)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    """For a marker that reached its test in a way that reading the files does not show."""
    if not config.pluginmanager.has_plugin(_SESSION) and any(
        item.get_closest_marker("rehit") for item in items
    ):
        _start(config, config.getoption("rehit_record"))


def _start(config: pytest.Config, is_recording: bool) -> None:
    from rehit import RehitError
    from rehit.run.pytest_session import CassetteSession

    try:
        session = CassetteSession(config.rootpath, is_recording)
    except RehitError as error:
        raise pytest.UsageError(f"rehit: {error}") from None
    config.pluginmanager.register(session, _SESSION)
    config.add_cleanup(session.close)


def _test_files(config: pytest.Config) -> Iterator[Path]:
    named = [Path(name.partition("::")[0]) for name in config.known_args_namespace.file_or_dir]
    configured = [
        path
        for pattern in config.getini("testpaths")
        for path in config.rootpath.glob(pattern.strip("./") or "*")
    ]
    patterns, skipped = (
        [*config.getini("python_files"), "conftest.py"],
        [*config.getini("norecursedirs"), "cassettes"],
    )
    for start in named or configured or [Path()]:
        if start.is_file():
            yield start
        for folder, subfolders, names in os.walk(start):
            is_environment = "pyvenv.cfg" in names or "conda-meta" in subfolders
            subfolders[:] = (
                [] if is_environment else [name for name in subfolders if not _matches(name, skipped)]
            )
            yield from (
                Path(folder, name) for name in names if name.endswith(".py") and _matches(name, patterns)
            )


def _matches(name: str, patterns: list[str]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)


def _has_marker(path: Path) -> bool:
    with suppress(OSError, SyntaxError, ValueError):
        if b"mark.rehit" in (source := path.read_bytes()):
            return any(
                isinstance(node, ast.Attribute) and node.attr == "rehit"
                for node in ast.walk(ast.parse(source))
            )
    return False
