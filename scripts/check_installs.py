"""Runs the main tests of the gateway and of `wrap` on the versions that users get.

The full suite runs on the pins in constraints.txt, which the heavy extras hold back. Each environment here is
a new base install, with no extra. Name environments as arguments to check only those.
"""

import subprocess
import sys
import tempfile
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
UV = (sys.executable, "-m", "uv", "--quiet")
TOOLS = (
    "anthropic",
    "httpx2",
    "hypothesis",
    "openai",
    "psutil",
    "pytest",
    "pytest-asyncio",
    "pytest-timeout",
)
GATEWAY = (
    *(f"tests/gateway/test_{name}.py" for name in ("fast_path", "forwarding", "sdks", "streams")),
    "tests/gateway/http",
    "tests/upstreams/test_http.py",
)
WRAP = ("tests/library/clients/test_wrap.py", "tests/library/clients/test_httpx_adapter.py")
CLIENT_KEYS = "tests/library/fingerprint/test_sdk_adapter.py"

QUICK = "not (semantic or restart or hard_exit)"  # the first needs an extra, and the others are slow
# What depends on the SDK's version: its types, streams, errors, copies and connection pools.
SDK = "own_types or every_api or broken_stream or own_timeout or left_alone or loops or httpx_adapter"


def floors() -> list[str]:
    """Each base dependency, pinned to the oldest version that pyproject.toml allows."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    if unbounded := [line for line in project["dependencies"] if ">=" not in line]:
        sys.exit(f"pyproject.toml gives no floor for {', '.join(unbounded)}")
    return [line.replace(">=", "==", 1) for line in project["dependencies"]]


# Each environment's requirements beside rehit and the tools, its tests, and which of those to run.
ENVIRONMENTS = {
    "newest": ([], (*GATEWAY, *WRAP, CLIENT_KEYS), QUICK),
    "floors": (floors(), GATEWAY + WRAP, QUICK),
    "openai-1": (["openai<2", "anthropic<1"], WRAP, SDK),
    "openai-2": (["openai>=2,<3", "anthropic>=1,<2"], WRAP, SDK),
}


def passes(name: str) -> bool:
    requirements, tests, selection = ENVIRONMENTS[name]
    with tempfile.TemporaryDirectory() as folder:
        python = f"{folder}/bin/python"
        pytest = (python, "-m", "pytest", "--quiet", "-p", "no:cacheprovider", f"--basetemp={folder}/tests")
        for command in (
            (*UV, "venv", "--python", sys.executable, folder),
            (*UV, "pip", "install", "--python", python, "--editable", ROOT, *TOOLS, *requirements),
            (*pytest, "-k", selection, *tests),
        ):
            done = subprocess.run(
                command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
            )
            if done.returncode:
                break
    print(f"The {name} install:\n{done.stdout}", flush=True)
    return done.returncode == 0


if __name__ == "__main__":
    names = sys.argv[1:] or list(ENVIRONMENTS)
    if unknown := set(names) - ENVIRONMENTS.keys():
        sys.exit(f"There is no environment {min(unknown)!r}; choose from {', '.join(ENVIRONMENTS)}.")
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(passes, names))
    if failed := [name for name, passed in zip(names, results, strict=True) if not passed]:
        sys.exit(f"Failed on: {', '.join(failed)}")
