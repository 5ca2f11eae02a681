"""Parses a chat or completion request. An unsupported field raises an error that names it."""

from typing import Any, NamedTuple

from rehit.core.errors import InputError
from rehit.engine.openai_api.chats import read_chat, text_parts
from rehit.engine.prompts import RECOMPUTE
from rehit.engine.sampling import MAX_CHOICES, Sampling, check_number
from rehit.engine.text.grammar import Constraint
from rehit.engine.text.template import Chat
from rehit.protocols.openai.provider import HARMLESS_FIELDS

_AS_GIVEN = (
    *("n", "temperature", "top_p", "top_k", "min_p", "seed", "ignore_eos"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
)
_PARSED = (
    "model",
    "stream_options",
    "max_tokens",
    "stop",
    "logit_bias",
    "logprobs",
    "cache_salt",
    "prediction",
)
# Hints for other servers, which never change an answer here.
_IGNORED = (
    *("verbosity", "cache_prompt", "keep_alive", "id_slot", "timings_per_token", "return_progress"),
    *("reasoning_format", "separate_reasoning", "stream_reasoning", "request_id", "priority"),
)
_COMMON = {*_AS_GIVEN, *_PARSED, *_IGNORED, *HARMLESS_FIELDS}
_CHAT_FIELDS = _COMMON | {
    *("messages", "max_completion_tokens", "top_logprobs", "blend", "chat_template_kwargs"),
    *("tools", "tool_choice", "parallel_tool_calls", "response_format", "reasoning_effort"),
}
_COMPLETION_FIELDS = _COMMON | {"prompt"}

# Unsupported fields are accepted with these values, which have no effect. Clients send them by default.
_NO_OP_VALUES: dict[str, tuple[Any, ...]] = {
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "parallel_tool_calls": (True, False),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "echo": (False,),
    "best_of": (1,),
    "suffix": ("",),
    "min_tokens": (0,),
    "add_generation_prompt": (True,),
    "include_stop_str_in_output": (False,),
    "no_stop_trim": (False,),
    "continue_final_message": (False,),
    "skip_special_tokens": (True,),
    "return_hidden_states": (False,),
}
_COMPLETION_TOKENS = 16  # the API's default


class CompletionRequest(NamedTuple):
    """A validated request. A chat fills `chat`, and a text completion fills `prompts`."""

    chat: Chat | None
    constraint: Constraint | None
    prompts: list[str | list[int]]
    sampling: Sampling
    stream: bool
    streams_usage: bool
    parts: list[str]  # of the last message, if they are to be blended
    recompute: float
    prediction: str
    salt: str

    @property
    def num_choices(self) -> int:
        return self.sampling.n * max(len(self.prompts), 1)


def read_request(body: dict[str, Any], is_chat: bool, defaults: dict[str, Any]) -> CompletionRequest:
    """`defaults` are the model's own sampling parameters."""
    fields = defaults | {name: value for name, value in body.items() if value is not None}
    for name in sorted(fields.keys() - (_CHAT_FIELDS if is_chat else _COMPLETION_FIELDS)):
        if fields[name] not in _NO_OP_VALUES.get(name, ()):
            raise InputError(f"the embedded engine does not support the parameter {name!r:.80}")
    stream_options = _typed(fields, "stream_options", dict, "an object") or {}
    for name in sorted(stream_options.keys() - {"include_usage", "include_obfuscation"}):
        if stream_options[name]:
            raise InputError(f"the embedded engine does not support the stream option {name!r:.80}")
    blend = _typed(fields, "blend", bool | int | float, "true, or the share of tokens to recompute")
    is_blended = blend is not None and blend is not False  # 0 blends, with nothing recomputed
    chat, constraint = read_chat(fields) if is_chat else (None, None)
    prediction = _typed(fields, "prediction", dict, "an object") or {"content": ""}
    completion = CompletionRequest(
        chat=chat,
        constraint=constraint,
        prompts=[] if is_chat else _prompts(fields["prompt"]),
        sampling=_sampling(fields, is_chat),
        stream=bool(_typed(fields, "stream", bool, "true or false")),
        streams_usage=bool(_typed(stream_options, "include_usage", bool, "true or false")),
        parts=text_parts(fields["messages"][-1].get("content"), "messages[-1]") if is_blended else [],
        recompute=RECOMPUTE if blend is True else blend,
        prediction="".join(text_parts(prediction.get("content"), "prediction")),
        salt=_typed(fields, "cache_salt", str, "a string") or "",
    )
    if completion.num_choices > MAX_CHOICES:
        raise InputError(f"the prompts times n may be at most {MAX_CHOICES}, not {completion.num_choices}")
    return completion


def _typed(fields: dict[str, Any], name: str, kind: Any, wanted: str) -> Any:
    if not isinstance(fields.get(name), kind | None):
        raise InputError(f"{name} must be {wanted}")
    return fields.get(name)


def _sampling(fields: dict[str, Any], is_chat: bool) -> Sampling:
    limit = "max_completion_tokens" if "max_completion_tokens" in fields else "max_tokens"
    if limit in fields:
        check_number(limit, fields[limit], True, 1, float("inf"))
    stop = _typed(fields, "stop", str | list, "a string or a list of strings") or []
    biases = _typed(fields, "logit_bias", dict, "an object") or {}
    if not all(token.isdecimal() and len(token) < 10 for token in biases):
        raise InputError("the keys of logit_bias must be token ids")
    return Sampling(
        max_tokens=fields.get(limit, None if is_chat else _COMPLETION_TOKENS),
        stop=(stop,) if isinstance(stop, str) else tuple(stop),
        logit_bias={int(token): bias for token, bias in biases.items()},
        logprobs=_chat_logprobs(fields) if is_chat else fields.get("logprobs"),
        **{name: fields[name] for name in _AS_GIVEN if name in fields},
    )


def _chat_logprobs(fields: dict[str, Any]) -> int | None:
    count: int = fields.get("top_logprobs", 0)
    check_number("top_logprobs", count, True, 0, 20)
    if _typed(fields, "logprobs", bool, "true or false"):
        return count
    if count:
        raise InputError("top_logprobs needs logprobs to be true")
    return None


def _prompts(prompt: str | list[Any]) -> list[str | list[int]]:
    prompts = [prompt] if isinstance(prompt, str) or not prompt or isinstance(prompt[0], int) else prompt
    for each in prompts:
        if not (
            isinstance(each, str) or (isinstance(each, list) and all(type(token) is int for token in each))
        ):
            raise InputError("prompt must be a string, a list of token ids, or a list of either")
    return prompts
