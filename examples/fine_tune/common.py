"""What the three fine-tuning examples share: made-up data, and a loop that measures each way to train."""

import argparse
import random
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.table import Table

_GOODS = [
    "kettle",
    "lamp",
    "tent",
    "radio",
    "chair",
    "rug",
    "clock",
    "drill",
    "scarf",
    "mirror",
    "fan",
    "mug",
]
_COLOURS = ["red", "blue", "green", "black", "white", "grey", "yellow", "pink"]


def stock(count: int) -> list[tuple[str, str]]:
    """Questions about a made-up shop, each with its answer."""
    chooser = random.Random(0)
    items = [f"{colour} {good}" for colour in _COLOURS for good in _GOODS]
    return [
        (f"Where is the {item}?", f"Aisle {chooser.randint(1, 9)} has the {item}.")
        for item in chooser.sample(items, min(count, len(items)))
    ]


@contextmanager
def command_line(description: str | None, model: str, examples: int) -> Iterator[argparse.Namespace]:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", default=model)
    parser.add_argument("--examples", type=int, default=examples)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--folder", type=Path, help="keep the caches here, so that a rerun starts warm")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary:
        args.folder = args.folder or Path(temporary)
        args.folder.mkdir(parents=True, exist_ok=True)
        yield args


class Comparison:
    """Trains a model once for each `run`, and prints the runs side by side."""

    def __init__(self, epochs: int, learning_rate: float) -> None:
        self._epochs, self._learning_rate = epochs, learning_rate
        self._table = Table("", "First epoch", "Last epoch", "Activations", "Loss by epoch", box=None)

    def run(
        self,
        name: str,
        model: torch.nn.Module,
        batches: Callable[[int], Iterable[Any]],
        backward: Callable[[Any], float],
    ) -> None:
        """`batches(epoch)` gives an epoch's data; `backward(batch)` adds gradients and returns the loss."""
        torch.manual_seed(0)
        optimiser = torch.optim.AdamW(
            [each for each in model.parameters() if each.requires_grad], self._learning_rate
        )
        memory, seconds, losses = _SavedForBackward(model), [], []
        for epoch in range(self._epochs):
            started, of_epoch = time.perf_counter(), []
            for batch in batches(epoch):
                with torch.autograd.graph.saved_tensors_hooks(memory.hold, lambda held: held.tensor):
                    of_epoch.append(backward(batch))
                optimiser.step()
                optimiser.zero_grad()
            seconds.append(f"{time.perf_counter() - started:.2f} s")
            losses.append(f"{sum(of_epoch) / len(of_epoch):.4f}")
        self._table.add_row(name, seconds[0], seconds[-1], f"{memory.peak / 1e6:.1f} MB", " ".join(losses))

    def show(self) -> None:
        Console(width=120).print(self._table)


class _SavedForBackward:
    """The most bytes that autograd held at once, weights aside. A checkpoint's own replay is not seen."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._weights = {each.untyped_storage().data_ptr() for each in model.parameters()}
        self._holders: dict[int, int] = {}
        self._bytes = self.peak = 0

    def hold(self, tensor: torch.Tensor) -> "_Held":
        self.count(tensor, 1)
        return _Held(tensor.detach(), self)

    def count(self, tensor: torch.Tensor, change: int) -> None:
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in self._weights:
            before = self._holders.get(storage.data_ptr(), 0)
            self._holders[storage.data_ptr()] = before + change
            self._bytes += storage.nbytes() * (bool(before + change) - bool(before))
            self.peak = max(self.peak, self._bytes)


class _Held:
    def __init__(self, tensor: torch.Tensor, memory: _SavedForBackward) -> None:
        self.tensor, self._memory = tensor, memory

    def __del__(self) -> None:
        self._memory.count(self.tensor, -1)
