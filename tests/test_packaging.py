"""The base package, installed outside the checkout."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.gateway import Gateway, is_hit, rehit

ROOT = Path(__file__).resolve().parent.parent


def run(*command):
    return subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True).stdout


@pytest.fixture(scope="module")
def base_environment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    return folder / "bin"


def wheel(folder):
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", folder, ROOT)
    return next(folder.glob("*.whl"))


def git_url(_):
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_it_serves_without_any_extra(source, base_environment, provider, tmp_path):
    pip = (sys.executable, "-m", "pip", "--python", base_environment / "python")
    run(*pip, "uninstall", "--yes", "rehit")
    run(*pip, "install", "--no-compile", "--constraint", ROOT / "constraints.txt", source(tmp_path))
    installed = {path.name for path in base_environment.parent.glob("lib/*/site-packages/*")}
    assert not installed & {"torch", "numpy", "numba", "onnxruntime", "redis"}
    assert list(base_environment.parent.glob("lib/*/site-packages/rehit/py.typed"))

    command = (base_environment / "rehit",)
    with Gateway(tmp_path, "--upstream", provider.url, command=command) as gateway:
        assert [is_hit(gateway.ask("A")) for _ in range(2)] == [False, True]
        assert gateway.client.get("/rehit/").status_code == 200
        assert gateway.stats()["hits"] == 1
    needs = {
        "engine": ("--model", "any"),
        "semantic": ("--upstream", provider.url, "--semantic"),
        "redis": ("--upstream", provider.url, "--store", "redis://127.0.0.1:9"),
        "tracing": ("--upstream", provider.url, "--tracing"),
    }
    for extra, flags in needs.items():
        refusal = rehit(
            tmp_path, "serve", "--port", 0, *flags, command=command, env={"REHIT_SECRET": "s" * 32}
        )
        assert f"'{extra}' extra" in refusal.stderr and "Traceback" not in refusal.stderr
