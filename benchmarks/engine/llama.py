"""llama.cpp as a peer: built from source for this CPU, and run in a process of its own."""

import json
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from benchmarks.engine.common import FOLDER, MODEL, THREADS, passage
from benchmarks.peers import peer_environment
from rehit.engine.models.checkpoint import Checkpoint

# Fastest first. The native build has crashed on CPUs with AMX.
_BUILDS = {
    "for this CPU": ("llama-cpp", "-DGGML_NATIVE=ON"),
    "for AVX-512 alone": ("llama-cpp-avx512", "-DGGML_NATIVE=OFF -DGGML_AVX2=ON -DGGML_AVX512=ON"),
    "for AVX2 alone": ("llama-cpp-avx2", "-DGGML_NATIVE=OFF -DGGML_AVX2=ON"),
}

Call = Callable[..., Any]


class StoppedError(Exception):
    """The worker's process has ended."""


@contextmanager
def llama_cpp() -> Iterator[Call]:
    """Yields the way to call a function of llama_worker.py."""
    with _worker(working_build()[1]) as call:
        yield call


@cache
def working_build() -> tuple[str, Path]:
    """The description and the programs of the first build that survives each kind of step that is timed."""
    failed = []
    for title, (name, flags) in _BUILDS.items():
        requirements = ("--no-binary=llama-cpp-python", "llama-cpp-python", "gguf")
        try:
            programs = peer_environment(name, *requirements, env={"CMAKE_ARGS": f"{flags} -DLLAVA_BUILD=OFF"})
            with _worker(programs) as call:
                for kind in ("f16", "q8_0"):
                    for flash, batch in ((True, 1), (False, 1), (True, 8), (False, 8)):
                        call("decode", gguf(call, kind), flash, passage(64), batch, 1)
        except (StoppedError, subprocess.CalledProcessError) as error:
            print(f"The build of llama.cpp {title} failed: {error}", flush=True)
            failed.append(title)
        else:
            return title + "".join(f" (the build {each} failed)" for each in failed), programs
    raise SystemExit("No build of llama.cpp runs here.")


def gguf(call: Call, kind: str = "f16", model: str = MODEL) -> str:
    """The path of the model as a GGUF file, which is made once."""
    path = FOLDER / f"{Path(model).name}-{kind}.gguf"
    if not path.exists():
        unfinished = path.with_suffix(".part")
        if kind == "f16":
            call("convert", str(Checkpoint(model).folder), str(unfinished))
        else:
            call("quantise", gguf(call, "f16", model), str(unfinished))
        unfinished.rename(path)
    return str(path)


@contextmanager
def _worker(programs: Path) -> Iterator[Call]:
    FOLDER.mkdir(parents=True, exist_ok=True)
    command = [programs / "python", "-P", Path(__file__).with_name("llama_worker.py"), str(THREADS)]
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with (FOLDER / "llama.log").open("w") as log, subprocess.Popen(command, stderr=log, **pipes) as worker:

        def call(*request: Any) -> Any:
            try:
                worker.stdin.write(json.dumps(request).encode() + b"\n")
                return json.loads(worker.stdout.readline())
            except (BrokenPipeError, ValueError):
                raise StoppedError(f"llama.cpp ended with status {worker.wait()}; see {log.name}") from None

        yield call
