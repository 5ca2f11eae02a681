"""A checkpoint's tensors under one set of names, with their shapes checked, for either back end."""

from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from rehit.core.errors import ConfigError
from rehit.engine.models.checkpoint import Checkpoint
from rehit.engine.pages.layout import Array

_DTYPES = {"BF16": ml_dtypes.bfloat16, "F16": np.float16, "F32": np.float32}


class Affine(NamedTuple):
    """A projection, whose weight is [output, input], or a norm."""

    weight: Array
    bias: Array | None = None


class LayerWeights(NamedTuple):
    attention_norm: Affine
    query: Affine
    key: Affine
    value: Affine
    out: Affine
    mlp_norm: Affine
    up: Affine
    down: Affine
    gate: Affine | None = None
    query_norm: Affine | None = None
    key_norm: Affine | None = None


class Weights:
    """Reads a checkpoint's tensors on demand, so that a back end can repack one layer at a time."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self.config = checkpoint, checkpoint.config
        self._is_gpt2 = self.config.architecture == "gpt2"
        self._files: dict[str, tuple[Path, str]] = {}
        for path in checkpoint.weight_files:
            try:
                file = safe_open(path, framework="numpy")
            except (SafetensorError, OSError) as error:
                raise ConfigError(f"cannot read {path}: {error}") from error
            for name in file.keys():  # noqa: SIM118 - it is no dict
                self._files[name.removeprefix("transformer.").removeprefix("model.")] = (path, name)

    def embeddings(self) -> Array:
        name = "wte.weight" if self._is_gpt2 else "embed_tokens.weight"
        return self._tensor(name, self.config.vocab_size, self.config.hidden_size)

    def positions(self) -> Array | None:
        shape = (self.config.max_tokens, self.config.hidden_size)
        return self._tensor("wpe.weight", *shape) if self._is_gpt2 else None

    def final_norm(self) -> Affine:
        return self._affine("ln_f" if self._is_gpt2 else "norm", self.config.hidden_size)

    def head(self) -> Affine:
        if self.config.tied_head and "lm_head.weight" not in self._files:
            return Affine(self.embeddings())
        return self._affine("lm_head", self.config.vocab_size, self.config.hidden_size)

    def layer(self, index: int) -> LayerWeights:
        return self._gpt2_layer(f"h.{index}") if self._is_gpt2 else self._llama_layer(f"layers.{index}")

    def _llama_layer(self, layer: str) -> LayerWeights:
        config, read = self.config, self._affine
        hidden, inner, head = config.hidden_size, config.inner_size, config.head_size
        norms_heads = config.architecture == "qwen3"
        return LayerWeights(
            attention_norm=read(f"{layer}.input_layernorm", hidden),
            query=read(f"{layer}.self_attn.q_proj", config.num_heads * head, hidden),
            key=read(f"{layer}.self_attn.k_proj", config.num_kv_heads * head, hidden),
            value=read(f"{layer}.self_attn.v_proj", config.num_kv_heads * head, hidden),
            out=read(f"{layer}.self_attn.o_proj", hidden, config.num_heads * head),
            mlp_norm=read(f"{layer}.post_attention_layernorm", hidden),
            gate=read(f"{layer}.mlp.gate_proj", inner, hidden),
            up=read(f"{layer}.mlp.up_proj", inner, hidden),
            down=read(f"{layer}.mlp.down_proj", hidden, inner),
            query_norm=read(f"{layer}.self_attn.q_norm", head) if norms_heads else None,
            key_norm=read(f"{layer}.self_attn.k_norm", head) if norms_heads else None,
        )

    def _gpt2_layer(self, layer: str) -> LayerWeights:
        def transposed(name: str, num_outputs: int, num_inputs: int) -> tuple[Array, Array]:
            weight = self._tensor(f"{layer}.{name}.weight", num_inputs, num_outputs)
            return weight.T, self._tensor(f"{layer}.{name}.bias", num_outputs)

        hidden, inner = self.config.hidden_size, self.config.inner_size
        weights, biases = (np.split(part, 3) for part in transposed("attn.c_attn", 3 * hidden, hidden))
        query, key, value = map(Affine, weights, biases)
        return LayerWeights(
            attention_norm=self._affine(f"{layer}.ln_1", hidden),
            query=query,
            key=key,
            value=value,
            out=Affine(*transposed("attn.c_proj", hidden, hidden)),
            mlp_norm=self._affine(f"{layer}.ln_2", hidden),
            up=Affine(*transposed("mlp.c_fc", inner, hidden)),
            down=Affine(*transposed("mlp.c_proj", hidden, inner)),
        )

    def _affine(self, name: str, *shape: int) -> Affine:
        bias = self._tensor(f"{name}.bias", shape[0]) if f"{name}.bias" in self._files else None
        return Affine(self._tensor(f"{name}.weight", *shape), bias)

    def _tensor(self, name: str, *shape: int) -> Array:
        if name not in self._files:
            raise ConfigError(f"the model's weights lack {name}")
        path, stored_name = self._files[name]
        file = safe_open(path, framework="numpy")  # afresh, or all that was read would stay mapped
        stored = file.get_slice(stored_name)
        if stored.get_dtype() not in _DTYPES:
            raise ConfigError(f"the engine does not support {stored.get_dtype()} weights, as in {name}")
        if tuple(stored.get_shape()) != shape:
            raise ConfigError(
                f"{name} has the shape {stored.get_shape()}, but config.json implies {list(shape)}"
            )
        tensor: Array = file.get_tensor(stored_name)
        return tensor


def quantise(weight: Array) -> tuple[Array, Array]:
    """int8 codes, and a scale for each output."""
    values = weight.astype(np.float32)
    scale = np.maximum(np.abs(values).max(axis=1) / 127, np.finfo(np.float32).tiny)
    return np.rint(values / scale[:, None]).astype(np.int8), scale
