"""Files of predictors and adapters: safetensors, marked with their kind, version and model."""

import json
import os
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from rehit.core.errors import InputError
from rehit.kv.compression.decoder import Decoder

VERSION = "1"
COMMANDS = {"predictors": "rehit kv calibrate", "adapter": "rehit kv finetune"}


def check_writable(path: Path) -> None:
    """Check the output path before a long job starts."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}") from error
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise InputError(f"Cannot write {path}: {'it is a folder' if path.is_dir() else 'permission denied'}")


def check_new_folder(path: Path) -> None:
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"{path} exists already: name a new or empty folder")
    check_writable(path.resolve().with_name(f".{path.resolve().name}"))


def save_tensors(
    path: Path, kind: str, decoder: Decoder, tensors: dict[str, Tensor], **settings: Any
) -> None:
    check_writable(path)
    marks = {
        "rehit": kind,
        "version": VERSION,
        "model": decoder.fingerprint(),
        "settings": json.dumps(settings),
    }
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_bytes(
            save({name: value.detach().cpu().contiguous() for name, value in tensors.items()}, marks)
        )
        draft.replace(path)
    except OSError as error:
        draft.unlink(missing_ok=True)
        raise InputError(f"Cannot write {path}: {error.strerror}") from error


def load_tensors(path: Path, kind: str, decoder: Decoder) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors, on the model's device, and the settings saved with them."""
    remedy = f"Make one with `{COMMANDS[kind]}`"
    try:
        with safe_open(path, "pt") as file:
            marks = file.metadata() or {}
            if marks.get("rehit") != kind:
                raise InputError(f"{path} is not a rehit {kind} file. {remedy}")
            if marks.get("version") != VERSION:
                raise InputError(f"{path} has format version {marks.get('version')}, not {VERSION}. {remedy}")
            if marks.get("model") != decoder.fingerprint():
                raise InputError(f"{path} was made for other weights than this model's. {remedy}")
            tensors = {name: file.get_tensor(name).to(decoder.device, copy=True) for name in file.keys()}  # noqa: SIM118
            return tensors, json.loads(marks["settings"])
    except (OSError, SafetensorError, KeyError, json.JSONDecodeError) as error:
        raise InputError(f"Cannot read the {kind} file {path}: {error}. {remedy}") from error
