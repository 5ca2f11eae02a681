"""Finds a tokenizer, and reduces it to plain data that can be hashed, kept and sent to other machines.

transformers often builds a different pipeline from the one in `tokenizer.json`, and its tokens are the
ones that a training script gets. So transformers resolves each tokenizer, once for a set of files.
"""

import os
import subprocess
import sys
from collections.abc import Mapping
from functools import cached_property
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import msgspec

from rehit.core.errors import ConfigError, first_line
from rehit.core.extras import needs_extra
from rehit.training.dataset.folder import Folder, file_digest, key_of, read_checked, write_checked

_FILES = ("*token*.json", "config.json", "vocab.*", "merges.txt", "tekken.json", "*.model", "*.jinja")
_NAMED_TEMPLATES = "additional_chat_templates/*.jinja"  # such as the one for conversations with tools
_OTHER_FOLDERS = ["[!a]*/*", "a[!d]*/*", "ad[!d]*/*"]  # the Hub's patterns have no "all but"


class TokenizerSpec(msgspec.Struct, frozen=True, dict=True):
    pipeline: str  # as `tokenizers.Tokenizer.to_str` writes it
    splits_special_tokens: bool = False
    eos_id: int | None = None
    pad_id: int | None = None
    special_tokens: dict[str, Any] = {}  # by role, for chat templates
    chat_template: str | None = None
    tool_template: str | None = None

    @cached_property
    def fingerprint(self) -> str:
        return key_of(msgspec.json.encode(self), _installed("tokenizers"))


def resolve_tokenizer(tokenizer: Any, folder: Folder) -> tuple[TokenizerSpec, Path | None]:
    """The tokenizer behind a name, a folder, a `tokenizer.json` or an object, and where it is kept."""
    if not isinstance(tokenizer, str | os.PathLike):
        return _spec_of(tokenizer), None
    path = Path(tokenizer).expanduser()
    if path.is_file():
        return _from_file(path), None
    if not path.is_dir():
        path = _download(os.fspath(tokenizer))
    files = sorted(
        {file for pattern in (*_FILES, _NAMED_TEMPLATES) for file in path.glob(pattern) if file.is_file()}
    )
    if not files:
        raise ConfigError(f"{tokenizer} holds no tokenizer files")
    if [file.name for file in files] == ["tokenizer.json"]:
        return _from_file(files[0]), None
    digests = [part for file in files for part in (file.name, file_digest(file))]
    kept = folder.tokenizer(key_of(_installed("transformers"), _installed("tokenizers"), *digests))
    spec = read_checked(kept, TokenizerSpec)
    if spec is None:
        spec = _resolve_in_child(path, os.fspath(tokenizer))
        write_checked(kept, spec)
    return spec, kept


def _installed(package: str) -> str:
    with needs_extra("training", "Building a data set"):
        try:
            return version(package)
        except PackageNotFoundError:
            raise ModuleNotFoundError(name=package) from None


def _download(name: str) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=list(_FILES), ignore_patterns=_OTHER_FOLDERS))
    except Exception as error:
        raise ConfigError(
            f"The tokenizer {name!r} is no file or folder, and Hugging Face did not give it: "
            f"{first_line(error)}"
        ) from error


def _from_file(path: Path) -> TokenizerSpec:
    from tokenizers import Tokenizer

    try:
        return _spec_of(Tokenizer.from_file(str(path)))
    except Exception as error:  # tokenizers raises nothing narrower
        raise ConfigError(f"{path} is not a tokenizer.json: {error}") from error


def _spec_of(tokenizer: Any) -> TokenizerSpec:
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    if not hasattr(backend, "to_str"):
        raise ConfigError(
            f"{type(tokenizer).__name__} is not built on the tokenizers library, as rehit needs"
        )
    # A call to a transformers tokenizer leaves its padding and truncation behind in the pipeline.
    parts = msgspec.json.decode(backend.to_str(), type=dict[str, msgspec.Raw])
    pipeline = msgspec.json.encode({**parts, "padding": None, "truncation": None}).decode()
    if backend is tokenizer:
        return TokenizerSpec(pipeline, backend.encode_special_tokens)
    templates = tokenizer.chat_template
    if not isinstance(templates, Mapping):
        templates = {"default": templates}
    return TokenizerSpec(
        pipeline,
        bool(tokenizer.split_special_tokens),
        tokenizer.eos_token_id,
        tokenizer.pad_token_id,
        dict(sorted(tokenizer.special_tokens_map.items())),
        templates.get("default"),
        templates.get("tool_use"),
    )


def _resolve_in_child(path: Path, name: str) -> TokenizerSpec:
    """In a child that hides torch, transformers loads in half the time and leaves no memory behind."""
    command = [sys.executable, "-P", "-m", __name__, str(path.absolute())]
    environment = {**os.environ, "TRANSFORMERS_VERBOSITY": "error", "PYTHONIOENCODING": "utf-8"}
    child = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, env=environment)
    if child.returncode:
        cause = child.stderr.decode(errors="replace").strip() or f"exit status {child.returncode}"
        raise ConfigError(f"Cannot load the tokenizer {name}: {' '.join(cause.split())[-500:]}")
    return msgspec.json.decode(child.stdout.splitlines()[-1], type=TokenizerSpec)


def _child_main(path: str) -> None:
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(path, trust_remote_code=False)
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder):  # what a bare config.json gives
            raise ConfigError("its vocabulary is missing")
        sys.stdout.buffer.write(b"\n" + msgspec.json.encode(_spec_of(tokenizer)))
    except Exception as error:
        sys.exit(str(error))
    sys.stdout.flush()
    os._exit(0)  # tearing down transformers would take a further quarter of a second


if __name__ == "__main__":
    _child_main(sys.argv[1])
