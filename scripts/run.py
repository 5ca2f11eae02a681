"""`make run`: installs the extras that the settings use, then becomes `rehit serve`."""

import argparse
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from rehit.cli.common import add_setting_arguments, settings_from
from rehit.core.errors import RehitError
from rehit.engine.options import DEFAULT_MODEL
from rehit.settings.gateway import Settings

ROOT = Path(__file__).resolve().parent.parent
STAMPS = Path(sys.prefix)


def main() -> None:
    arguments = sys.argv[1:]
    parser = argparse.ArgumentParser(prog="rehit serve", allow_abbrev=False)
    add_setting_arguments(parser)
    parser.add_argument("--json", action="store_true")
    try:
        settings = settings_from(parser.parse_args(arguments))
    except RehitError as error:
        sys.exit(f"rehit: {error}")
    if not settings.all_services() and not settings.model:
        arguments += ["--model", DEFAULT_MODEL]
    install([extra for extra in extras_for(settings) if not is_installed(extra)])
    os.execv(sys.executable, [sys.executable, "-m", "rehit", "serve", *arguments])


def extras_for(settings: Settings) -> Iterator[str]:
    is_sharded = settings.tensor_parallel * settings.pipeline_parallel > 1
    uses = {
        "engine": settings.model or not settings.all_services(),
        "torch": settings.backend == "torch" or settings.device != "cpu" or settings.prune or is_sharded,
        "semantic": settings.semantic,
        "redis": settings.store.lower().startswith("redis"),
        "encryption": os.environ.get("REHIT_ENCRYPTION_KEY"),
        "tracing": settings.tracing,
    }
    return (extra for extra, is_used in uses.items() if is_used)


def is_installed(extra: str) -> bool:
    changed = max((ROOT / name).stat().st_mtime for name in ("pyproject.toml", "constraints.txt"))
    stamps = (STAMPS / f".{extra}", STAMPS / ".everything")
    return any(stamp.exists() and stamp.stat().st_mtime >= changed for stamp in stamps)


def install(extras: list[str]) -> None:
    if not extras:
        return
    print(f"Installing the extras: {', '.join(extras)}", flush=True)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-compile"]
    wanted = ["--constraint", "constraints.txt", "--editable", f".[{','.join(extras)}]"]
    if subprocess.run([*pip, *wanted], cwd=ROOT).returncode:
        sys.exit("rehit: the extras could not be installed")
    for extra in extras:
        (STAMPS / f".{extra}").touch()


if __name__ == "__main__":
    main()
