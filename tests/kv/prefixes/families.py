"""Tiny random decoders of every kind of cache."""

import torch
import transformers

from tests.kv.tiny import VOCABULARY

WINDOW = 24
_SLIDING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_local_experts": 2, "num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 16}

ATTENTION = {
    "llama": {},
    "gpt2": {},
    "bloom": {},
    "phi3": {},
    "qwen3_moe": _EXPERTS,
    "deepseek_v3": {"num_key_value_heads": 4, "kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8}
    | {"qk_nope_head_dim": 8, "v_head_dim": 4},
    "mistral": {"sliding_window": WINDOW},
    "gemma3_text": _SLIDING,
    "gpt_oss": _SLIDING | _EXPERTS,
}
RECURRENT = {
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen3_next": _EXPERTS
    | {"layer_types": ["linear_attention", "full_attention"], "shared_expert_intermediate_size": 16}
    | {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2}
    | {"linear_num_value_heads": 2},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 64},
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "mamba2": {"num_heads": 8, "n_groups": 1, "state_size": 8, "chunk_size": 16},
}


def decoder(kind="llama", seed=0, **settings):
    shape = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    shape |= {"head_dim": 8, "intermediate_size": 32, "vocab_size": VOCABULARY, "initializer_range": 0.2}
    shape |= {"bos_token_id": None, "eos_token_id": None, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(
        kind, **shape | (ATTENTION | RECURRENT).get(kind, {}) | settings
    )
    torch.manual_seed(seed)
    return transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
