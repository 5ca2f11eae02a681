"""A model's files, in a folder or from the Hugging Face hub. Nothing in them is run or unpickled."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

from blake3 import blake3

from rehit.core.errors import ConfigError, first_line
from rehit.engine.models.config import read_config

_INDEX = "model.safetensors.index.json"
_TEXT_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")
_SMALL_FILES = ("config.json", "generation_config.json", *_TEXT_FILES, _INDEX)


class Checkpoint:
    """Finds or downloads a model, and reads its configuration."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.folder = _find(name)
        self.fields = read_json(self.folder / "config.json")
        if not self.fields:
            raise ConfigError(f"{self.folder} is not a model: it has no config.json")
        self.config = read_config(self.fields)
        self.weight_files = _weight_files(self.folder)
        if missing := [path.name for path in self.weight_files if not path.is_file()]:
            raise ConfigError(f"the model {name} has no {missing[0]}; the engine reads safetensors only")

    @cached_property
    def weights_digest(self) -> str:
        """A hash of the contents of every file that keys and values depend on."""
        return _digest([self.folder / "config.json", *self.weight_files])

    @cached_property
    def text_digest(self) -> str:
        """A hash of the tokenizer, the chat template and the generation settings."""
        return _digest([self.folder / name for name in (*_TEXT_FILES, "generation_config.json")])


def read_json(path: Path) -> dict[str, Any]:
    """The JSON object in a file, or an empty one if the file does not exist."""
    try:
        fields = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, RecursionError) as error:
        raise ConfigError(f"cannot read {path}: {error}") from error
    if not isinstance(fields, dict):
        raise ConfigError(f"{path} must hold a JSON object")
    return fields


def _digest(paths: list[Path]) -> str:
    whole = blake3()
    for path in paths:
        part = blake3(max_threads=blake3.AUTO)
        whole.update((part.update_mmap(path) if path.is_file() else part).digest())
    return whole.hexdigest()


def _weight_files(folder: Path) -> list[Path]:
    single = folder / "model.safetensors"
    shards = {} if single.is_file() else read_json(folder / _INDEX).get("weight_map", {})
    return [folder / Path(name).name for name in sorted(set(shards.values()))] or [single]


def _find(name: str) -> Path:
    if name and (folder := Path(name).expanduser()).is_dir():
        return folder
    from huggingface_hub import hf_hub_download, snapshot_download, try_to_load_from_cache

    try:
        # A model that is already here starts without the network.
        if isinstance(tokenizer := try_to_load_from_cache(name, "tokenizer.json"), str):
            folder = Path(tokenizer).parent
            needed = (folder / "config.json", folder / "tokenizer_config.json", *_weight_files(folder))
            if all(path.is_file() for path in needed):
                return folder
        read_config(read_json(Path(hf_hub_download(name, "config.json"))))  # refuse before the long download
        # The weights come last, so a folder with weights is a complete download.
        folder = Path(snapshot_download(name, allow_patterns=list(_SMALL_FILES)))
        return Path(snapshot_download(name, allow_patterns=[path.name for path in _weight_files(folder)]))
    except ConfigError:
        raise
    except Exception as error:  # the hub's client raises many kinds
        raise ConfigError(
            f"the model {name!r} is not a folder and cannot be downloaded: {first_line(error)}"
        ) from error
