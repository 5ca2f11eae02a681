"""Sentence models from a hub or a folder, on ONNX Runtime where they have ONNX weights and else on torch."""

import json
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from blake3 import blake3

from rehit.core.extras import needs_extra
from rehit.semantic.embedders.base import Embedder, EmbedderError, unit_vectors
from rehit.semantic.vectors import Vectors

with needs_extra("semantic", "The semantic cache"):
    import onnxruntime
    from huggingface_hub import list_repo_files, snapshot_download
    from tokenizers import Tokenizer

DEFAULT_MODEL = "Xenova/all-MiniLM-L6-v2"

_WEIGHTS = (
    "onnx/model_quantized.onnx",
    "model_quantized.onnx",
    "onnx/model.onnx",
    "model.onnx",
    "model.safetensors",
)
_SETTINGS = ["config.json", "tokenizer.json", "sentence_bert_config.json", "1_Pooling/config.json"]
_DEFAULT_MAX_TOKENS = 256  # what sentence models are commonly trained on, whatever their positions allow
_MAX_CHARACTERS_A_TOKEN = 40

Forward = Callable[[Any], Any]  # token ids (1, tokens) -> (1, tokens, dimensions) or (1, dimensions)


class ModelEmbedder(Embedder):
    def __init__(self, name: str) -> None:
        folder = Path(name).expanduser()
        folder = folder if folder.is_dir() else _download(name)
        weights = _weights_in(folder)
        if weights is None or not (folder / "tokenizer.json").exists():
            raise EmbedderError(f"{name} needs a tokenizer.json and one of {', '.join(_WEIGHTS)}")
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        config = _settings(folder / "config.json")
        stated = _settings(folder / "sentence_bert_config.json").get("max_seq_length", _DEFAULT_MAX_TOKENS)
        self._max_tokens = min(stated, config.get("max_position_embeddings", stated))
        pooling = _settings(folder / "1_Pooling" / "config.json")
        self._pooled_token = 0 if pooling.get("pooling_mode_cls_token") else None
        self._pooled_token = -1 if pooling.get("pooling_mode_lasttoken") else self._pooled_token
        self._unknown = {self._tokenizer.token_to_id(token) for token in ("[UNK]", "<unk>")}
        self._token_ids = lru_cache(maxsize=64)(lambda text: self._tokenizer.encode(text).ids)
        self._forward = _on_onnx(weights) if weights.suffix == ".onnx" else _on_torch(folder)
        digest = blake3(repr(self._pooled_token).encode())
        for path in (folder / "tokenizer.json", *sorted(weights.parent.glob(f"{weights.name}*"))):
            digest.update_mmap(path)
        self.identity = f"model {digest.hexdigest(12)}"

    def embed(self, texts: Sequence[str]) -> Vectors:
        # A quantised model scales by the whole batch, so batching would change each text's vector.
        return unit_vectors([self._embed(text) for text in texts], len(texts))

    def reads_whole(self, text: str) -> bool:
        if len(text) > self._max_tokens * _MAX_CHARACTERS_A_TOKEN:
            return False
        return len(self._token_ids(text)) <= self._max_tokens and self.knows_script(text)

    def knows_script(self, text: str) -> bool:
        ids = self._token_ids(text[: self._max_tokens * _MAX_CHARACTERS_A_TOKEN])
        return sum(token in self._unknown for token in ids) * 5 <= len(ids)

    def _embed(self, text: str) -> Any:
        ids = self._token_ids(text)
        if len(ids) > self._max_tokens:
            ids = [*ids[: self._max_tokens - 1], ids[-1]]
        states = self._forward(np.array([ids], dtype=np.int64))[0]
        if states.ndim == 1:
            return states
        return states.sum(axis=0) if self._pooled_token is None else states[self._pooled_token]


def _download(name: str) -> Path:
    if name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise EmbedderError(f"There is no folder {name}")
    with suppress(OSError):
        kept = Path(snapshot_download(name, local_files_only=True, allow_patterns=["tokenizer.json"]))
        if _weights_in(kept) and (kept / "tokenizer.json").exists():
            return kept
    files = list_repo_files(name)
    weights = [f"{path}*" for path in _WEIGHTS if path in files][:1]
    return Path(snapshot_download(name, allow_patterns=_SETTINGS + weights))


def _weights_in(folder: Path) -> Path | None:
    return next((folder / path for path in _WEIGHTS if (folder / path).exists()), None)


def _settings(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.exists() else {}


def _on_onnx(weights: Path) -> Forward:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # questions are short, and the other cores serve requests
    session = onnxruntime.InferenceSession(str(weights), options, providers=["CPUExecutionProvider"])
    inputs = {node.name for node in session.get_inputs()}
    outputs = [node.name for node in session.get_outputs()]
    wanted = ["sentence_embedding" if "sentence_embedding" in outputs else outputs[0]]

    def forward(ids: Any) -> Any:
        given = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        return session.run(wanted, {name: given[name] for name in inputs})[0]

    return forward


def _on_torch(folder: Path) -> Forward:
    with needs_extra("torch", "An embedder without ONNX weights"):
        import torch
        from transformers import AutoModel

    model = AutoModel.from_pretrained(folder, use_safetensors=True).eval()
    one_at_a_time = threading.Lock()

    def forward(ids: Any) -> Any:
        with one_at_a_time, torch.inference_mode():
            return model(torch.from_numpy(ids).to(model.device)).last_hidden_state.float().cpu().numpy()

    return forward
