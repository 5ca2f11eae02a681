"""The first and second start of the 1.7B model, each in a new process, up to its first token."""

import os
import subprocess
import sys
import tempfile
import time

from benchmarks.engine.common import LARGE_MODEL, THREADS
from rehit.engine.models.checkpoint import Checkpoint

_SCRIPT = """
import sys
from rehit.engine import Engine
Engine(sys.argv[1], threads=int(sys.argv[2])).generate("Hello", 1)
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


def starts() -> dict[str, float]:
    """Seconds, and the greater peak of resident memory as a multiple of the checkpoint."""
    checkpoint, found, peaks = Checkpoint(LARGE_MODEL), {}, []
    command = [sys.executable, "-c", _SCRIPT, checkpoint.folder, str(THREADS)]
    with tempfile.TemporaryDirectory() as folder:
        empty_caches = os.environ | {"XDG_CACHE_HOME": folder, "NUMBA_CACHE_DIR": folder}
        for name in ("first", "second"):
            started = time.perf_counter()
            peaks.append(1024 * int(subprocess.check_output(command, env=empty_caches)))
            found[name] = time.perf_counter() - started
    return found | {"peak": max(peaks) / sum(path.stat().st_size for path in checkpoint.weight_files)}
