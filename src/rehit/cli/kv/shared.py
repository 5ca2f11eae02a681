"""What the `rehit kv` actions have in common."""

import argparse
import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from rich import progress
from rich.console import Console
from rich.table import Column, Table

from rehit.core.errors import ConfigError

if TYPE_CHECKING:
    from rehit.kv.compression.decoder import Decoder

PATHS: dict[str, Any] = {"nargs": "+", "type": Path, "metavar": "PATH"}

_Item = TypeVar("_Item")


def open_decoder(args: argparse.Namespace, is_for_fitting: bool = False) -> "Decoder":
    from rehit.kv.compression.decoder import Decoder, load_model

    decoder = Decoder(load_model(args.model, args.dtype, args.device))
    if not decoder.has_tokenizer:
        raise ConfigError(f"{args.model} has no tokenizer: save one in the model's folder")
    if is_for_fitting and args.dtype == "auto" and decoder.is_emulated:
        decoder.model.float()  # faster, and fitted weights work in any precision
    return decoder


def fitting_length(asked: int | None, room: int, default: int) -> int:
    if (asked or min(default, 256)) > room:
        raise ConfigError(f"This model has room for --tokens {max(room, 0)} at most")
    return asked or min(default, room)


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    columns = [Column(name.replace(", ", ",\n"), justify="right") for name in header[1:]]
    table = Table(header[0], *columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    Console(width=200, highlight=False).print(table)  # A narrow terminal wraps, rather than cut a figure.


def track(items: Iterable[_Item], description: str, total: int | None = None) -> Iterable[_Item]:
    console = Console(stderr=True)
    return progress.track(items, description, total, console=console, disable=not console.is_terminal)


def at_least(least: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"must be a whole number of at least {least}, not {text!r}")
        return int(text)

    return whole_number


def add_training_arguments(parser: argparse.ArgumentParser, steps: int, tokens: int, rate: float) -> None:
    add = parser.add_argument
    add("--steps", type=at_least(1), default=steps, metavar="N", help=f"training steps ({steps})")
    add("--tokens", type=at_least(32), metavar="N", help=f"sample length (up to {tokens})")
    add("--learning-rate", type=_rate, default=rate, metavar="RATE", help=f"the peak learning rate ({rate})")


def _rate(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be above 0, not {text!r}")
    return float(text)
