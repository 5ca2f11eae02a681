"""All that compression needs to know about a transformers model."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any

import torch
from blake3 import blake3
from safetensors import SafetensorError
from torch import Tensor
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from rehit.core.errors import ConfigError, first_line
from rehit.kv.compression.attention import Attend
from rehit.kv.compression.names import MODEL_TYPES

_IMPLEMENTATION = "rehit"


def _delegate(module: Any, queries: Tensor, keys: Tensor, values: Tensor, *_: Any, **extras: Any) -> Any:
    scaling = extras.get("scaling") or queries.shape[-1] ** -0.5
    return extras["rehit_attend"](module.layer_idx, queries, keys, values, scaling).transpose(1, 2), None


def load_model(name: str, dtype: str = "auto", device: str = "cpu") -> Any:
    """A causal language model from a Hugging Face name or a folder."""
    try:
        place = torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:
        raise ConfigError(f"Cannot use the device {device!r}: {first_line(error)}") from error
    try:
        return AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(place)
    except (OSError, ValueError, RuntimeError, ImportError, SafetensorError) as error:
        raise ConfigError(f"Cannot load the model {name!r}: {first_line(error)}") from error


class Decoder:
    """Gives compression one interface to every supported transformers architecture."""

    def __init__(self, model: Any, tokenizer: Any = None) -> None:
        modules = model.modules() if isinstance(model, torch.nn.Module) else ()
        inner = next((module for module in modules if isinstance(module, PreTrainedModel)), None)
        kind = type(model).__name__ if inner is None else inner.config.model_type
        if inner is None or kind not in MODEL_TYPES or getattr(inner.config, "add_cross_attention", False):
            raise ConfigError(
                f"KV compression does not support this model ({kind}). "
                f"It takes transformers decoders of these types: {', '.join(MODEL_TYPES)}"
            )
        AttentionInterface.register(_IMPLEMENTATION, _delegate)
        self.model, self.base, self.config = inner, inner.base_model, inner.config
        self.plain_forward: Callable[..., Any] = partial(type(self.base).forward, self.base)
        self._is_gpt2 = kind == "gpt2"
        self.blocks = self.base.h if self._is_gpt2 else self.base.layers
        self.num_layers: int = len(self.blocks)
        self.num_heads: int = self.config.num_attention_heads
        self.num_kv_heads: int = getattr(self.config, "num_key_value_heads", None) or self.num_heads
        self.head_size: int = (
            getattr(self.config, "head_dim", None) or self.config.hidden_size // self.num_heads
        )
        self.max_positions: int = self.config.max_position_embeddings
        self.sliding_window: int | None = getattr(self.config, "sliding_window", None)
        # Some models change these with the length. Keep one copy, so that a rotation can be undone.
        self._frequencies = None if self._is_gpt2 else self.base.rotary_emb.inv_freq.float()
        self._given_tokenizer = tokenizer
        self._spellings: dict[int, str] = {}

    @property
    def device(self) -> torch.device:
        return self.base.get_input_embeddings().weight.device

    @property
    def entry_bytes(self) -> int:
        """One head's key and value for one token."""
        return int(2 * self.head_size * self.model.dtype.itemsize)

    @property
    def is_emulated(self) -> bool:
        """Without AVX-512, torch multiplies in 16 bits many times slower than in 32."""
        is_narrow: bool = self.device.type == "cpu" and self.model.dtype.itemsize == 2
        return is_narrow and torch.backends.cpu.get_cpu_capability() != "AVX512"

    def run(self, attend: Attend, positions: Tensor, **inputs: Any) -> Any:
        """The base model's output, with `attend` in place of its attention and its cache."""
        implementation = self.config._attn_implementation
        self.config._attn_implementation = _IMPLEMENTATION
        try:
            inputs |= {"position_ids": positions, "use_cache": False, "return_dict": True}
            return self.plain_forward(**inputs, rehit_attend=attend)
        finally:
            self.config._attn_implementation = implementation

    def logits(self, hidden: Tensor) -> Tensor:
        return self.model.get_output_embeddings()(hidden).float()

    @contextmanager
    def watch_similarity(self) -> Iterator[list[Tensor]]:
        """Collects for each layer the cosine [B, T] of the hidden state before and after attention."""
        names = ("ln_1", "ln_2") if self._is_gpt2 else ("input_layernorm", "post_attention_layernorm")
        cosines: list[Tensor] = []
        before: list[Tensor] = []

        def compare(_: Any, inputs: tuple[Tensor]) -> None:
            cosines.append(torch.cosine_similarity(before.pop().float(), inputs[0].float(), dim=-1).detach())

        with ExitStack() as hooks:
            for block in self.blocks:
                first, second = (getattr(block, name) for name in names)
                hooks.enter_context(
                    first.register_forward_pre_hook(lambda _, inputs: before.append(inputs[0]))
                )
                hooks.enter_context(second.register_forward_pre_hook(compare))
            yield cosines

    def projections(self) -> dict[str, tuple[Any, int, int]]:
        """Every attention projection by name, with its input and output widths."""
        names = ("attn.c_attn", "attn.c_proj") if self._is_gpt2 else [f"self_attn.{x}_proj" for x in "qkvo"]
        found = {}
        for index, block in enumerate(self.blocks):
            for name in names:
                module = block.get_submodule(name)
                inputs, outputs = module.weight.shape if self._is_gpt2 else module.weight.shape[::-1]
                found[f"{index}_{name.partition('.')[2]}"] = (module, inputs, outputs)
        return found

    def rotate(self, keys: Tensor, positions: Tensor) -> Tensor:
        """Move `keys` [..., h] on by `positions` [...]. Learned positions cannot be moved, and stay."""
        if self._frequencies is None:
            return keys
        angles = positions[..., None].float() * self._frequencies.to(keys.device)
        cos, sin = angles.cos(), angles.sin()
        first, second = keys.chunk(2, dim=-1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(keys.dtype)

    def fingerprint(self) -> str:
        """Tells models apart by a sample of their weights' signs, which is the same in any precision."""
        digest = blake3()
        for weight in self.base.parameters():
            digest.update(bytes(weight.detach().flatten()[:4096].signbit().tolist()))
        return digest.hexdigest(16)

    @cached_property
    def _tokenizer(self) -> Any:
        if self._given_tokenizer is not None or not self.model.name_or_path:
            return self._given_tokenizer
        try:
            tokenizer = AutoTokenizer.from_pretrained(self.model.name_or_path)
        except (OSError, ValueError):
            return None
        # A folder with no tokenizer files can yield an empty one.
        return tokenizer if tokenizer.encode("text", add_special_tokens=False) else None

    @property
    def has_tokenizer(self) -> bool:
        return self._tokenizer is not None

    @property
    def tokenizer(self) -> Any:
        if self._tokenizer is None:
            raise ConfigError(
                "This needs the model's tokenizer, which was not found with it: pass tokenizer="
            )
        return self._tokenizer

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def spell(self, token_ids: Sequence[int]) -> list[str]:
        """The text of each token."""
        if unknown := set(token_ids) - self._spellings.keys():
            # Some tokenizers drop a first token's leading space, so each is decoded after another.
            lead = self.encode("a")
            skip = len(self.tokenizer.decode(lead))
            self._spellings |= {token: self.tokenizer.decode([*lead, token])[skip:] for token in unknown}
        return [self._spellings[token] for token in token_ids]

    def chat_frame(self) -> tuple[str, str]:
        """The text before and after a user's message, up to where the answer begins."""
        if not self.tokenizer.chat_template:
            return self.tokenizer.bos_token or "", "\n"
        message = [{"role": "user", "content": "\0"}]
        text = self.tokenizer.apply_chat_template(
            message, tokenize=False, add_generation_prompt=True, enable_thinking=False
        )
        before, _, after = text.partition("\0")
        return before, after
