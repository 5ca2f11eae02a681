"""Peers live in environments of their own, so that their pins never touch the project's."""

import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from benchmarks.report import ROOT


def peer_environment(name: str, *requirements: str, env: Mapping[str, str] | None = None) -> Path:
    """The `bin` folder of an environment that holds the requirements. It is built once."""
    folder = ROOT / ".peers" / name
    stamp, wanted = folder / "requirements.txt", "\n".join(requirements)
    if not stamp.exists() or stamp.read_text() != wanted:
        print(f"Installing {name} in {folder}", flush=True)
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        install = [folder / "bin" / "pip", "install", "--quiet", *requirements]
        subprocess.run(install, check=True, env={**os.environ, **(env or {})})
        stamp.write_text(wanted)
    return folder / "bin"
