"""The size of a KV cache, worked out from a model's config.json. It needs neither weights nor torch."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from rehit.core.errors import ConfigError, first_line
from rehit.core.extras import needs_extra
from rehit.core.units import format_size
from rehit.kv.compression import names as methods
from rehit.kv.compression.names import EXACT_TAIL, FULL, MODEL_TYPES, NUM_SINKS, Names, tokens_within

VALUE_BYTES = {"float16": 2, "bfloat16": 2, "float32": 4}
_MAX_CONFIG_BYTES = 10_000_000
_MAX_LAYERS = 10_000
# Configuration fields of models whose cache is not plain keys and values in every layer.
_OTHER_DESIGNS = """kv_lora_rank is_encoder_decoder num_kv_shared_layers attn_layer_period mamba_d_state
    block_types hybrid_override_pattern full_attn_idxs cross_attention_layers""".split()


class Shape(NamedTuple):
    model_type: str
    num_layers: int
    num_kv_heads: int
    head_size: int
    max_tokens: int | None
    windows: tuple[int | None, ...]  # for each layer, the most tokens that it holds


class Plan(NamedTuple):
    method: str
    keep: float
    bytes_per_token: int
    bytes_per_user: int
    shared_bytes: int
    users: int
    note: str


def read_shape(model: str) -> Shape:
    """`model` is a folder, a config.json or a Hugging Face name."""
    path = _find_config(model)
    try:
        with open(path, "rb") as file:
            data = file.read(_MAX_CONFIG_BYTES + 1)
        if len(data) > _MAX_CONFIG_BYTES:
            raise ConfigError(f"{path} is larger than the limit of {format_size(_MAX_CONFIG_BYTES)}")
        fields = json.loads(data)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}") from error
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ConfigError(f"{path} is not JSON: {error}") from error
    if isinstance(fields, dict):
        fields = fields.get("text_config") or fields
    if not isinstance(fields, dict):
        raise ConfigError(f"{path} must hold a JSON object")
    return _shape_of(fields)


def plan(shape: Shape, method: str, keep: float, context: int, memory: int, dtype: str) -> Plan:
    """What `rehit.kv.compress` holds for each user after a prompt of `context` tokens."""
    names, keep = Names() if method == FULL else methods.parse_names(method), methods.parse_keep(keep)
    if names.scorer is None or (names.scorer == "stopwords" and names.budget is None):
        keep = 1.0
    lengths = [tokens_within(keep, min(context, window or context)) for window in shape.windows]
    per_user = shape.num_kv_heads * sum(
        _head_bytes(length, shape.head_size, VALUE_BYTES[dtype], names.quantiser, layer)
        for layer, length in enumerate(lengths)
    )
    width, shared, note = shape.num_kv_heads * shape.head_size, 0, ""
    if names.quantiser == "aqua":
        shared = (shape.num_layers - 1) * (3 * width + 28) * width + 16 * width
        note = f"{format_size(shared)} goes to predictors, once."
    elif names.scorer == "stopwords" and keep == 1:
        note = "this is the most that it holds; what it saves depends on the text."
    elif names.budget or names.scorer in ("kvzip", "anchor"):
        note = "a prompt's whole cache exists while it is read, so leave room for one."
    if method != FULL and (
        shape.model_type not in MODEL_TYPES or any((w or context) < context for w in shape.windows)
    ):
        note = "an estimate only, since rehit.kv.compress does not support this model at this length."
    return Plan(
        method, keep, round(per_user / context), per_user, shared, max(memory - shared, 0) // per_user, note
    )


def _head_bytes(length: int, head_size: int, value_bytes: int, quantiser: str | None, layer: int) -> int:
    num_exact = length if quantiser is None else min(length, NUM_SINKS + EXACT_TAIL)
    num_coded, exact = length - num_exact, num_exact * 2 * head_size * value_bytes
    if quantiser == "aqua":  # Layer 0 has 4 bits and the positions; a key and a value have a scale each.
        return exact + (
            num_coded * (head_size + 4) + 4 * length if layer == 0 else num_coded * (head_size // 2 + 4)
        )
    # A value has its range; a run of 32 keys has one for each channel, and a mask.
    codes = 2 * head_size if quantiser == "int8" else head_size
    return exact + num_coded * (codes + 4) + -(-num_coded // 32) * (4 * head_size + 32)


def _shape_of(fields: dict[str, Any]) -> Shape:
    def optional(*names: str) -> int | None:
        for name in names:
            if (value := fields.get(name)) is not None:
                if type(value) is not int or value < 1:
                    raise ConfigError(f"The model's {name} must be a whole number above 0, not {value!r}")
                return value
        return None

    def needed(*names: str) -> int:
        if (value := optional(*names)) is None:
            raise ConfigError(f"The model's configuration has no {names[0]}: is it a transformer decoder?")
        return value

    if other := next((name for name in _OTHER_DESIGNS if fields.get(name)), None):
        raise ConfigError(
            f"This model's cache is not plain keys and values (it has {other}), so it cannot be planned"
        )
    model_type = str(fields.get("model_type"))
    if "bert" in model_type and not fields.get("is_decoder"):
        raise ConfigError(f"This model is an encoder ({model_type}), which has no KV cache")
    num_layers, num_heads = needed("num_hidden_layers", "n_layer"), needed("num_attention_heads", "n_head")
    if num_layers > _MAX_LAYERS:
        raise ConfigError(f"The model has {num_layers:,} layers; the limit is {_MAX_LAYERS:,}")
    is_multi_query = fields.get("multi_query") and not fields.get("new_decoder_architecture")
    window = optional("sliding_window") if fields.get("use_sliding_window", True) else None
    # Gemma's configurations may leave out a head size that does not follow from the width.
    head_size = optional("head_dim", "kv_channels") or (256 if model_type.startswith("gemma") else None)
    return Shape(
        model_type,
        num_layers,
        1 if is_multi_query else optional("num_key_value_heads", "num_kv_heads", "n_head_kv") or num_heads,
        head_size or max(needed("hidden_size", "n_embd") // num_heads, 1),
        optional("max_position_embeddings", "n_positions"),
        tuple(window if slides else None for slides in _sliding_layers(fields, num_layers)),
    )


def _sliding_layers(fields: dict[str, Any], num_layers: int) -> list[bool]:
    """Which layers use a sliding window. Without `layer_types`, only Mistral's do, which overestimates."""
    kinds = fields.get("layer_types")
    if kinds is None:
        return [fields.get("model_type") in ("mistral", "mixtral")] * num_layers
    known = ("full_attention", "sliding_attention")
    if not isinstance(kinds, list) or len(kinds) != num_layers or any(kind not in known for kind in kinds):
        raise ConfigError(
            f"The model's layer_types must be {num_layers} of {' and '.join(known)} to be planned"
        )
    return [kind == "sliding_attention" for kind in kinds]


def _find_config(model: str) -> Path:
    path = Path(model).expanduser()
    if model and path.exists():
        return path / "config.json" if path.is_dir() else path
    with needs_extra("engine", "Fetching a model's configuration by name"):
        from huggingface_hub import hf_hub_download
    try:
        return Path(hf_hub_download(model, "config.json"))
    except Exception as error:  # The hub's client raises many kinds.
        raise ConfigError(
            f"{model!r} is not a folder, and its config.json cannot be downloaded: {first_line(error)}"
        ) from error
