import subprocess
import sys
import textwrap

import pytest

import rehit


@pytest.fixture
def cache(tmp_path):
    with rehit.Cache(tmp_path / "store") as opened:
        yield opened


@pytest.fixture
def run_script(tmp_path):
    """Runs source as a program of its own, with `cache` open on the store of the `cache` fixture."""

    def run(source, *arguments, store="store"):
        script = tmp_path / "script.py"
        opening = f"import os, sys, rehit\ncache = rehit.Cache({str(tmp_path / store)!r})\n"
        script.write_text(opening + textwrap.dedent(source))
        done = subprocess.run(
            [sys.executable, script, *arguments], capture_output=True, text=True, timeout=240
        )
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout.split()

    return run
