"""A model's files, in a folder or from the Hugging Face hub. Nothing in them is run or unpickled."""

import json
import time
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from blake3 import blake3
from platformdirs import user_cache_path

from rehit.core.errors import ConfigError, first_line
from rehit.engine.models.config import read_config

LEAST_CACHED_BYTES = 20_000_000  # smaller weights are hashed and packed in a moment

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
        self.generation = read_json(self.folder / "generation_config.json")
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


def cache_folder() -> Path:
    """Where packed weights and the hashes of large files are kept."""
    return user_cache_path("rehit") / "weights"


def _digest(paths: list[Path]) -> str:
    return blake3(
        b"".join(_file_digest(path) if path.is_file() else blake3().digest() for path in paths)
    ).hexdigest()


def _file_digest(path: Path) -> bytes:
    """A large file's hash is remembered under its inode and change time, which any edit moves."""
    stat = path.stat()
    identity = (str(path.resolve()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    note = cache_folder() / f"{blake3(repr(identity).encode()).hexdigest(16)}.hash"
    with suppress(OSError):
        if len(known := note.read_bytes()) == blake3.digest_size:
            return known
    # Within a tick of the file system's clock, a further edit could leave the change time as it is.
    is_settled = time.time() - stat.st_ctime > 2
    digest = blake3(max_threads=blake3.AUTO).update_mmap(path).digest()
    if stat.st_size >= LEAST_CACHED_BYTES and is_settled:
        with suppress(OSError):
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_bytes(digest)
    return digest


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
