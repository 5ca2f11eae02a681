"""Runs the examples of one page as a reader would: in order, in one shell and one empty folder."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from tests.docs.pages import ROOT
from tests.docs.stand_ins import StandIns
from tests.support.gateway import environment

_MARK = "--- the example at line"
_PATIENCE = 540  # seconds for a whole page
# Only these come from the developer's shell, so that no real key or endpoint reaches an example.
_INHERITED = re.compile(r"HOME|LANG|LC_.*|TMPDIR|XDG_CACHE_HOME|HF_.*|NUMBA_.*|SSL_CERT_.*|.*_CA_BUNDLE")


class ExampleFailed(Exception):
    pass


def is_run(block):
    return block.language in ("python", "sh") or block.file_name is not None


def run_examples(blocks, scratch):
    """Returns what the examples printed. Raises ExampleFailed with the output of the one that failed."""
    folder = scratch / "reader"
    shutil.copytree(ROOT / "examples", folder / "examples", ignore=shutil.ignore_patterns("__pycache__"))
    with StandIns(scratch) as stand_ins:
        script = [
            f"scratch={shlex.quote(str(scratch))}",
            Path(__file__).with_name("prelude.sh").read_text(),
        ]
        for block in filter(is_run, blocks):
            try:
                script += [f"echo '{_MARK} {block.line}'", _as_shell(block, stand_ins, scratch)]
            except ValueError as error:
                raise ExampleFailed(f"line {block.line}: {error}") from None
        (scratch / "page.sh").write_text("\n".join(script))
        status, output = _run(scratch, folder, _variables(scratch) | stand_ins.variables())
        if stand_ins.proxy.calls:
            raise ExampleFailed(f"an example tried to reach {stand_ins.proxy.calls[0].headers['host']}")
    if status != 0:
        raise ExampleFailed(f"{_MARK}{output.rpartition(_MARK)[2]}\nexit status {status}")
    return output


def _as_shell(block, stand_ins, scratch):
    if block.language == "sh":
        text = re.sub(
            r"(?m)^(git clone|pip install|docker) .*://.*",
            lambda m: re.sub(r"\S+://\S+", "URL", m[0]),
            block.text,
        )
        text = (
            stand_ins.replaced_in(text)
            .replace(".venv/bin/rehit", "rehit")
            .replace(".venv/bin/python", "python")
        )
        return re.sub(
            r"(?m)^(.*\brehit serve\b.*?) &(\s+#.*)?$", r"\1", text
        )  # the prelude puts it in the background
    source = scratch / f"block-{block.line}"
    source.write_text(stand_ins.replaced_in(block.text))
    name = block.file_name or f"example_{block.line}.py"
    saving = f"mkdir -p {Path(name).parent}; cp {shlex.quote(str(source))} {name}"
    return saving if block.file_name else f"{saving}; python {name}; rm {name}"


def _variables(scratch):
    inherited = environment(scratch)
    variables = {name: value for name, value in inherited.items() if _INHERITED.fullmatch(name)}
    return variables | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}


def _run(scratch, folder, variables):
    log = scratch / "output.log"
    with log.open("w") as output:
        shell = subprocess.Popen(
            ["bash", scratch / "page.sh"],
            cwd=folder,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        with suppress(subprocess.TimeoutExpired):
            shell.wait(_PATIENCE)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)  # the gateways that the page started
    return shell.wait(), log.read_text(errors="replace")
