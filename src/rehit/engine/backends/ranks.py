"""Starts the worker ranks of a sharded engine, and runs their command loop.

Under torchrun the processes exist already. Otherwise rank 0 starts the workers on this machine.
"""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, suppress
from typing import Any

import msgspec
import numpy as np
import torch
from torch import distributed

from rehit.core.errors import ConfigError, RehitError, first_line
from rehit.engine.backends.base import Segment
from rehit.engine.backends.links import Links
from rehit.engine.backends.sizing import count_threads
from rehit.engine.backends.split import ModelShard, check_split
from rehit.engine.backends.torch_backend import TorchBackend
from rehit.engine.models.checkpoint import Checkpoint
from rehit.engine.models.weights import Weights
from rehit.engine.options import EngineOptions, launched_rank

_LOADING_SECONDS = 1800


class Forward(msgspec.Struct, tag=True):
    segments: list[dict[str, Any]]
    num_layers: int | None


class Read(msgspec.Struct, tag=True):
    slot: int


class Write(msgspec.Struct, tag=True):
    slot: int
    content: bytes


class Stop(msgspec.Struct, tag=True):
    pass


Command = Forward | Read | Write | Stop


def start_workers(
    checkpoint: Checkpoint, options: EngineOptions, stack: ExitStack
) -> tuple[TorchBackend, Links]:
    """Load rank 0's shard and wait for the workers. Closing `stack` ends the workers started here."""
    processes = []
    if launched_rank(options) is None:
        path = os.path.join(stack.enter_context(tempfile.TemporaryDirectory(prefix="rehit-")), "meeting")
        store = distributed.FileStore(path, -1)
        settings = msgspec.json.encode(options).decode()
        # Workers use this process's import path, and ignore modules in the working directory.
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
        command = [sys.executable, "-P", "-m", __name__, str(checkpoint.folder), settings, path]
        for rank in range(1, options.num_ranks):  # a new session keeps Ctrl-C from the workers
            processes.append(
                subprocess.Popen(
                    [*command, str(rank)], stdin=subprocess.PIPE, env=environment, start_new_session=True
                )
            )
            stack.callback(_end, processes[-1])
    else:
        store = _launcher_store(options)
    backend = _load_part(checkpoint, options, 0)
    deadline = time.monotonic() + _LOADING_SECONDS
    while not store.check([f"ready{rank}" for rank in range(1, options.num_ranks)]):
        for rank, process in enumerate(processes, start=1):
            if process.poll() is not None:
                raise ConfigError(
                    f"rank {rank} ended with status {process.returncode} while it loaded the model"
                )
        if time.monotonic() > deadline:
            raise ConfigError(f"the other ranks did not load the model within {_LOADING_SECONDS} seconds")
        time.sleep(0.02)
    store.set("start", "")
    return backend, backend.connect(store, is_local=bool(processes))


def follow(name: str, options: EngineOptions, rank: int, path: str | None = None) -> None:
    """Load one shard of the model, and run rank 0's commands until it sends Stop."""
    store = _launcher_store(options) if path is None else distributed.FileStore(path, -1)
    backend = _load_part(Checkpoint(name), options, rank)
    store.set(f"ready{rank}", "")
    while not store.check(["start"]):
        time.sleep(0.02)
    try:
        links = backend.connect(store, is_local=path is not None)
        # torchrun and systemd signal every process, but rank 0 still needs the workers to save pages.
        with suppress(ValueError):  # only the main thread may set these
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, signal.SIG_IGN)
        _run_commands(backend, links)
    except RuntimeError as error:
        raise RehitError(f"rank {rank} stops: {first_line(error)}") from error


def _run_commands(backend: TorchBackend, links: Links) -> None:
    memory = backend.memory
    while True:
        match msgspec.msgpack.decode(links.receive_bytes(0, is_idle=True).data, type=Command):
            case Forward(segments, num_layers):
                backend.forward([Segment(**fields) for fields in segments], num_layers)
            case Read(slot):
                links.send_bytes(memory.read(slot).tobytes(), 0)
            case Write(slot, content):
                memory.write(slot, memory.layout.view(np.frombuffer(content, np.uint8)))
            case _:
                return


def _load_part(checkpoint: Checkpoint, options: EngineOptions, rank: int) -> TorchBackend:
    part = ModelShard(rank, options.tensor_parallel, options.pipeline_parallel)
    check_split(checkpoint.config, part)
    is_launched = launched_rank(options) is not None
    device, num_here = options.device, int(os.environ["LOCAL_WORLD_SIZE"]) if is_launched else part.num_ranks
    if device == "cuda":
        device = f"cuda:{os.environ['LOCAL_RANK'] if is_launched else rank}"
    # The stages of a pipeline take turns, so each may use every core.
    torch.set_num_threads(max(count_threads(options) // min(part.tensor_parallel, num_here), 1))
    return TorchBackend(Weights(checkpoint), options, device, part)


def _launcher_store(options: EngineOptions) -> Any:
    store, _, size = next(distributed.rendezvous("env://"))
    if size != options.num_ranks:
        raise ConfigError(f"torchrun started {size} processes, but the layout needs {options.num_ranks}")
    # Every rank counts its own engines, so that a later one does not find an earlier one's keys.
    return distributed.PrefixStore(f"rehit{store.add(f'rehit/engines{launched_rank(options)}', 1)}", store)


def _end(process: "subprocess.Popen[bytes]") -> None:
    with process:
        process.kill()  # rank 0 has already saved the worker's pages


def _end_with_first_rank() -> None:
    """Exit when rank 0 does. Standard input is a pipe from rank 0, so it closes even on a crash."""
    os.read(0, 1)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_end_with_first_rank, daemon=True).start()
    _folder, _settings, _path, _rank = sys.argv[1:]
    try:
        follow(_folder, EngineOptions(**msgspec.json.decode(_settings)), int(_rank), _path)
    except RehitError as error:
        sys.exit(f"rehit: {error}")
