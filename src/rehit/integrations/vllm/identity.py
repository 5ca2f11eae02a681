"""Hashes what vLLM's pages depend on, besides their tokens: weights, settings, adapters and media."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

from blake3 import blake3

from rehit.core.bounded import BoundedMap

_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".json", ".py")
_EVERY_TOKEN_KEPT = ("FullAttentionSpec", "MLAAttentionSpec")


class Unsupported(Exception):
    """Says why the store cannot be used, for a server or for one request."""


def server_digest(config: Any, kv_cache_config: Any, version: str, weights_version: str | None) -> str:
    """`weights_version` stands for the weights, in place of a hash of their files."""
    model, parallel = config.model_config, config.parallel_config
    specs = [group.kv_cache_spec for group in kv_cache_config.kv_cache_groups]
    layers = getattr(specs[0], "kv_cache_specs", {"": specs[0]}).values() if len(specs) == 1 else specs
    if len(specs) != 1 or any(type(spec).__name__ not in _EVERY_TOKEN_KEPT for spec in layers):
        raise Unsupported("vLLM does not keep every token's keys and values for this model")
    if parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size > 1:
        raise Unsupported("context parallelism spreads a page over several blocks")
    if config.weight_transfer_config is not None or config.load_config.load_format == "dummy":
        raise Unsupported("the weights in memory are not those of the model's files")
    settings = {name: value for name, value in model.hf_config.to_dict().items() if name != "_name_or_path"}
    draft, media = config.speculative_config, model.multimodal_config
    parts = (
        version,
        weights_version or files_digest(_model_files(model)),
        settings,
        (model.dtype, model.quantization, model.disable_sliding_window, model.max_model_len),
        (config.cache_config.cache_dtype, specs[0].block_size, config.device_config.device_type),
        (parallel.tensor_parallel_size, parallel.pipeline_parallel_size, config.attention_config.backend),
        draft and (draft.method, draft.model),
        media and (media.mm_processor_kwargs, media.media_io_kwargs),
    )
    return blake3(json.dumps(parts, default=str).encode()).hexdigest()


def media_by_page(request: Any, page_tokens: int) -> dict[int, str]:
    """Two images have the same placeholder tokens, so each counts in the page where it begins."""
    found: defaultdict[int, str] = defaultdict(str)
    for item in request.mm_features or ():
        place = item.mm_position
        found[place.offset // page_tokens] += repr((item.identifier, place.offset, place.length))
    return found


class Adapters:
    """Knows each LoRA adapter by its files, since a name can be given to new weights."""

    def __init__(self) -> None:
        self._first_seen = BoundedMap[int, tuple[list[Any], str]](100_000)

    def digest(self, adapter: Any) -> str:
        if adapter is None:
            return ""
        files = _files_in(_folder_of(adapter.lora_path, "adapter_config.json"))
        stamps = [(file, file.stat().st_size, file.stat().st_ctime_ns) for file in files]
        if adapter.lora_int_id not in self._first_seen:
            self._first_seen[adapter.lora_int_id] = stamps, files_digest(files)
        first_stamps, digest = self._first_seen[adapter.lora_int_id]
        if stamps != first_stamps:  # vLLM may hold the old weights or the new
            raise Unsupported(
                f"the files of the adapter {adapter.lora_name} have changed since it was loaded"
            )
        return digest


def files_digest(files: list[Path]) -> str:
    digest = blake3()
    for file in files:
        blob = file.resolve()
        is_named_by_hash = file.is_symlink() and blob.parent.name == "blobs"  # in Hugging Face's cache
        content = (
            blob.name if is_named_by_hash else blake3(max_threads=blake3.AUTO).update_mmap(file).hexdigest()
        )
        digest.update(repr((file.name, content)).encode())
    return digest.hexdigest()


def _model_files(model: Any) -> list[Path]:
    name = model.model_weights or model.model
    return (
        [Path(name)] if Path(name).is_file() else _files_in(_folder_of(name, "config.json", model.revision))
    )


def _folder_of(name: str, config_file: str, revision: str | None = None) -> Path:
    if Path(name).expanduser().is_dir():
        return Path(name).expanduser()
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, config_file, revision=revision, local_files_only=True)).parent
    except (OSError, ValueError):
        raise Unsupported(f"the files of {name} are not on this machine; set weights_version") from None


def _files_in(folder: Path) -> list[Path]:
    files = sorted(file for file in folder.iterdir() if file.suffix in _SUFFIXES)
    if all(file.suffix in (".json", ".py") for file in files):
        raise Unsupported(f"there are no weights in {folder}; set weights_version")
    return files
