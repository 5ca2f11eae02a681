"""A model's shape, from its config.json. An unsupported setting raises an error that names it."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from rehit.core.errors import ConfigError
from rehit.engine.pages.layout import Array

LLAMA_FAMILY = ("llama", "mistral", "qwen2", "qwen3")
ARCHITECTURES = (*LLAMA_FAMILY, "gpt2")

# Settings that change the computation, with the values that are implemented. The first is the default.
_LLAMA_SETTINGS = {
    "hidden_act": ("silu", "swish"),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "quantization_config": (None,),
}
_GPT2_SETTINGS = {
    "activation_function": ("gelu_new", "gelu_pytorch_tanh"),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "add_cross_attention": (False,),
    "quantization_config": (None,),
}


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    architecture: str
    num_layers: int
    hidden_size: int
    inner_size: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    vocab_size: int
    max_tokens: int
    epsilon: float
    tied_head: bool
    windows: tuple[int, ...]  # for each layer, how many tokens a query sees, itself included
    frequencies: tuple[float, ...] = ()  # of the rotary embedding; none where positions are learned

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            is_count = name.endswith(("_size", "_heads", "_layers", "_tokens"))
            if is_count and not (type(value) is int and value > 0):
                raise ValueError(f"{name} is {value!r}")
        if self.num_heads % self.num_kv_heads:
            raise ValueError("the KV heads do not divide the query heads")
        if len(self.windows) != self.num_layers or min(self.windows) < 1:
            raise ValueError("the sliding windows do not fit the layers")
        if self.frequencies and self.head_size % 2:
            raise ValueError("the head size is odd")

    def rotation(self, positions: Array) -> tuple[Array, Array]:
        """Cosines and sines, [token, half a head]. The angles are rounded as in training."""
        angles = positions.astype(np.float32)[:, None] * np.array(self.frequencies, np.float32)
        return np.cos(angles), np.sin(angles)


def read_config(fields: dict[str, Any]) -> ModelConfig:
    architecture = fields.get("model_type")
    if architecture not in ARCHITECTURES:
        named = ", ".join(map(str, fields.get("architectures") or ()))
        raise ConfigError(
            f"the engine does not support the architecture {architecture!r}{named and f' ({named})'}; "
            f"it supports {', '.join(ARCHITECTURES)}"
        )
    try:
        return _gpt2(fields) if architecture == "gpt2" else _llama(fields)
    except ConfigError:
        raise
    except KeyError as error:
        raise ConfigError(f"the model's config.json has no {error}") from error
    except (TypeError, ValueError, ZeroDivisionError) as error:
        raise ConfigError(f"the model's config.json is not valid: {error}") from error


def _check_settings(fields: dict[str, Any], implemented: dict[str, Any]) -> None:
    for name, values in implemented.items():
        if fields.get(name) is not None and fields[name] not in values:
            raise ConfigError(f"the engine does not support the model's {name} = {fields[name]!r}")


def _gpt2(fields: dict[str, Any]) -> ModelConfig:
    _check_settings(fields, _GPT2_SETTINGS)
    return ModelConfig(
        architecture="gpt2",
        num_layers=fields["n_layer"],
        hidden_size=fields["n_embd"],
        inner_size=fields.get("n_inner") or 4 * fields["n_embd"],
        num_heads=fields["n_head"],
        num_kv_heads=fields["n_head"],
        head_size=fields["n_embd"] // fields["n_head"],
        vocab_size=fields["vocab_size"],
        max_tokens=fields["n_positions"],
        epsilon=float(fields.get("layer_norm_epsilon", 1e-5)),
        tied_head=fields.get("tie_word_embeddings", True),
        windows=(fields["n_positions"],) * fields["n_layer"],
    )


def _llama(fields: dict[str, Any]) -> ModelConfig:
    rope = fields.get("rope_scaling") or fields.get("rope_parameters") or {}
    _check_settings(fields | rope, _LLAMA_SETTINGS)
    num_heads = fields["num_attention_heads"]
    head_size = fields.get("head_dim") or fields["hidden_size"] // num_heads
    return ModelConfig(
        architecture=fields["model_type"],
        num_layers=fields["num_hidden_layers"],
        hidden_size=fields["hidden_size"],
        inner_size=fields["intermediate_size"],
        num_heads=num_heads,
        num_kv_heads=fields.get("num_key_value_heads") or num_heads,
        head_size=head_size,
        vocab_size=fields["vocab_size"],
        max_tokens=fields["max_position_embeddings"],
        epsilon=float(fields.get("rms_norm_eps", 1e-6)),
        tied_head=fields.get("tie_word_embeddings", False),
        windows=_windows(fields),
        frequencies=_frequencies({"rope_theta": fields.get("rope_theta") or 10_000} | rope, head_size),
    )


def _windows(fields: dict[str, Any]) -> tuple[int, ...]:
    architecture, whole = fields["model_type"], fields["max_position_embeddings"]
    layers = range(fields["num_hidden_layers"])
    window = min(fields.get("sliding_window", 4096) or whole, whole)
    if architecture == "mistral":
        return (window,) * len(layers)
    if architecture == "llama" or not fields.get("use_sliding_window"):
        return (whole,) * len(layers)
    if kinds := fields.get("layer_types"):
        return tuple(window if kind == "sliding_attention" else whole for kind in kinds)
    return tuple(window if layer >= fields.get("max_window_layers", 28) else whole for layer in layers)


def _frequencies(rope: dict[str, Any], head_size: int) -> tuple[float, ...]:
    frequencies = float(rope["rope_theta"]) ** -(np.arange(0, head_size, 2) / head_size)
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if kind == "linear":
        frequencies /= rope["factor"]
    elif kind == "llama3":  # slow frequencies are stretched, fast ones kept, and those between blended
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
        kept = np.interp(turns, (rope["low_freq_factor"], rope["high_freq_factor"]), (0, 1))
        frequencies *= kept + (1 - kept) / rope["factor"]
    elif kind != "default":
        raise ConfigError(
            f"the engine does not support the model's rope_type {kind!r}; it supports default, linear, llama3"
        )
    return tuple(frequencies.tolist())
