"""Runs the main tests of the gateway and of `wrap` on the versions that users get.

The full suite runs on the pins in constraints.txt, which the heavy extras hold back. Each environment here is
a new base install, with no extra. Name environments as arguments to check only those.
"""

import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
UV = (sys.executable, "-m", "uv", "--quiet")
TOOLS = ("anthropic", "hypothesis", "openai", "psutil", "pytest", "pytest-asyncio", "pytest-timeout")
GATEWAY = (
    *(f"tests/gateway/test_{name}.py" for name in ("fast_path", "forwarding", "sdks", "streams")),
    "tests/gateway/http",
    "tests/upstreams/test_http.py",
)
WRAP = ("tests/library/clients", "tests/library/fingerprint/test_sdk_adapter.py")

SELECTION = "not (semantic or restart or hard_exit)"  # the first needs an extra, and the others are slow


def floors() -> list[str]:
    """Each base dependency, pinned to the oldest version that pyproject.toml allows."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    if unbounded := [line for line in project["dependencies"] if ">=" not in line]:
        sys.exit(f"pyproject.toml gives no floor for {', '.join(unbounded)}")
    return [line.replace(">=", "==", 1) for line in project["dependencies"]]


# Each environment's requirements beside rehit and the tools, and its tests.
ENVIRONMENTS = {
    "newest": ([], GATEWAY + WRAP),
    "floors": (floors(), GATEWAY + WRAP),
}


def passes(name: str) -> bool:
    requirements, tests = ENVIRONMENTS[name]
    print(f"Checking the {name} install", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        python = f"{folder}/bin/python"
        commands = (
            (*UV, "venv", "--python", sys.executable, folder),
            (*UV, "pip", "install", "--python", python, "--editable", ROOT, *TOOLS, *requirements),
            (python, "-m", "pytest", "--quiet", "-k", SELECTION, *tests),
        )
        return all(subprocess.run(command, cwd=ROOT).returncode == 0 for command in commands)


if __name__ == "__main__":
    names = sys.argv[1:] or list(ENVIRONMENTS)
    if unknown := set(names) - ENVIRONMENTS.keys():
        sys.exit(f"There is no environment {min(unknown)!r}; choose from {', '.join(ENVIRONMENTS)}.")
    if failed := [name for name in names if not passes(name)]:
        sys.exit(f"Failed on: {', '.join(failed)}")
