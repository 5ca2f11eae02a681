"""POST …/chat/completions"""

from typing import Any

from rehit.core.prices import Usage
from rehit.core.reasons import Reason
from rehit.protocols.base import ParsedRequest, Resemblance
from rehit.protocols.canonical import COMMON_SHAPERS, canonical_turns
from rehit.protocols.conversation import Content, text_of
from rehit.protocols.openai.choices import ChoicesApi, ended_choice
from rehit.protocols.openai.expectations import expectations
from rehit.protocols.openai.provider import HARMLESS_FIELDS, OpenAiPromptCache
from rehit.protocols.text import is_blank, only_client_tools
from rehit.protocols.usable import Choice, Expectations, ToolCall

_CLIENT_TOOLS = ("function", "custom")
_SEARCH_FIELDS = frozenset(
    {"web_search_options", "plugins", "data_sources", "search_parameters", "enable_search"}
)
_SUBSTANCE = ("tool_calls", "function_call", "refusal", "audio", "images")


class ChatApi(ChoicesApi):
    """OpenAI's chat completions."""

    name = "chat"
    route = "/chat/completions"
    prompt_field = "messages"
    harmless = HARMLESS_FIELDS
    shapers = COMMON_SHAPERS | {"messages": canonical_turns}
    reply_kind = "chat.completion"
    chunk_kind = "chat.completion.chunk"
    prompt_cache = OpenAiPromptCache("messages", ("text", "image_url", "input_audio", "file"))

    def recognises(self, body: dict[str, Any]) -> Resemblance:
        return Resemblance.SHAPE if "messages" in body else Resemblance.NONE

    def _bypass(self, fields: dict[str, Any], model: str) -> Reason | None:
        searches = any(fields[name] not in (None, False, []) for name in _SEARCH_FIELDS & fields.keys())
        if searches or not only_client_tools(fields, _runs_on_client):
            return Reason.HOSTED_TOOL
        return super()._bypass(fields, model)

    def _is_empty(self, choice: dict[str, Any]) -> bool:
        message = choice.get("message") or {}
        content = message.get("content")
        if type(content) is list:
            content = text_of(content).strip() or [
                p for p in content if p["type"] not in ("text", "thinking")
            ]
        return is_blank(content) and not any(map(message.get, _SUBSTANCE))

    def _pieces(self, choice: dict[str, Any]) -> list[dict[str, Any]] | None:
        delta = dict(choice.pop("message"))
        if delta.get("audio") or not isinstance(delta.get("content"), str | None):
            return None
        if delta.get("tool_calls"):
            delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(delta["tool_calls"])]
        opening = {"role": delta.pop("role", "assistant"), "content": delta.get("content") and ""}
        piece = {"index": choice["index"], "logprobs": None, "finish_reason": None}
        return [
            piece | {"delta": opening},
            piece | {"delta": delta, "logprobs": choice.get("logprobs")},
            choice | {"delta": {}, "logprobs": None},
        ]

    def _expectations(self, fields: dict[str, Any]) -> Expectations:
        return expectations(fields, [*(fields.get("tools") or ()), *(fields.get("functions") or ())])

    def _choices(self, reply: dict[str, Any]) -> list[Choice]:
        choices = []
        for choice in reply["choices"]:
            message = choice["message"]
            calls = [call.get("function") or call["custom"] for call in message.get("tool_calls") or ()]
            calls += filter(None, [message.get("function_call")])
            named = [ToolCall(call["name"], call.get("arguments") or {}) for call in calls]
            choices.append(
                ended_choice(choice, text_of(message.get("content")), named, bool(message.get("refusal")))
            )
        return choices

    def _content(self, reply: dict[str, Any]) -> Content:
        messages = [choice["message"] for choice in reply["choices"]]
        reasons = [choice["finish_reason"] for choice in reply["choices"]]
        calls = [
            call.get("function") or call["custom"] for m in messages for call in m.get("tool_calls") or ()
        ]
        calls += [message["function_call"] for message in messages if message.get("function_call")]
        return Content(
            text="\n".join(text_of(m.get("content")) or m.get("refusal") or "" for m in messages),
            calls=tuple(f"{call['name']}({call.get('arguments', call.get('input', ''))})" for call in calls),
            refused="content_filter" in reasons or any(message.get("refusal") for message in messages),
            num_choices=len(messages),
        )

    def _reply(
        self, query: ParsedRequest, name: str, text: str, created: int, usage: Usage
    ) -> dict[str, Any]:
        message = {"role": "assistant", "content": text, "refusal": None}
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": "stop"}
        return self._envelope(query, f"chatcmpl-{name}", created, usage) | {"choices": [choice]}


def _runs_on_client(tool: Any) -> bool:
    return (
        type(tool) is dict and tool.get("type", "function" if "function" in tool else None) in _CLIENT_TOOLS
    )
