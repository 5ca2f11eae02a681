"""Many chat templates ignore tools or a system message. What one cannot write goes into the messages' text.

Tools then take Hermes's tags and the engine's wording, so that a tuned model is served as it was trained.
"""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

from rehit.training.dataset.chat.formats import Conversation, Message, joined, with_system

_MARK = "probe7f3a"
_ID = "a1b2c3d4e"  # Mistral's templates insist on nine characters
_ASKED, _ANSWERED = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}


class Abilities(NamedTuple):
    """What a chat template writes by itself."""

    system: bool
    tools: bool
    calls: bool  # and their results

    @classmethod
    def of(cls, render: Callable[[Conversation], str]) -> "Abilities":
        """Tries the template. `render` raises ValueError if the template refuses a conversation."""

        def shows(messages: list[Message], tool: str | None, *marks: str) -> bool:
            function = {"name": tool, "description": "", "parameters": {"type": "object", "properties": {}}}
            try:
                text = render(
                    Conversation(messages, [{"type": "function", "function": function}] * bool(tool))
                )
            except ValueError:
                return False
            return all(mark in text for mark in marks)

        function = {"name": "f", "arguments": {"x": f"{_MARK}call"}}
        call = {
            **_ANSWERED,
            "content": "",
            "tool_calls": [{"id": _ID, "type": "function", "function": function}],
        }
        result = {"role": "tool", "content": f"{_MARK}result", "name": "f", "tool_call_id": _ID}
        return cls(
            system=shows([{"role": "system", "content": _MARK}, _ASKED, _ANSWERED], None, _MARK),
            tools=shows([_ASKED, _ANSWERED], _MARK, _MARK),
            calls=shows([_ASKED, call, result, _ANSWERED], "f", f"{_MARK}call", f"{_MARK}result"),
        )

    def fit(self, conversation: Conversation) -> Conversation:
        """The conversation in a form of which the template loses nothing."""
        messages, tools = conversation
        if tools and not self.tools:
            messages, tools = with_system(messages, _describe(tools)), []
        if not self.calls:
            messages = _with_calls_as_text(messages)
        if not self.system and [message["role"] for message in messages[:2]] == ["system", "user"]:
            system, first, *rest = messages
            messages = [{**first, "content": joined(system["content"], first["content"])}, *rest]
        return Conversation(messages, tools)


def _describe(tools: list[dict[str, Any]]) -> str:
    listed = _tagged("tools", "\n".join(map(_json, tools)))
    example = _tagged("tool_call", _json({"name": "function_name", "arguments": {"key": "value"}}))
    return (
        f"You can call these functions:\n{listed}\n\nTo call one, write:\n{example}\n\n"
        "Its result will follow in <tool_response> tags."
    )


def _with_calls_as_text(messages: list[Message]) -> list[Message]:
    written: list[Message] = []
    for previous, message in zip([None, *messages], messages, strict=False):
        if message["role"] == "tool":
            # The results of parallel calls share a turn, since some templates insist that roles alternate.
            earlier = [written.pop()["content"]] if previous and previous["role"] == "tool" else []
            text = "\n".join([*earlier, _tagged("tool_response", message["content"])])
            written.append({"role": "user", "content": text})
        else:
            message = dict(message)
            calls = [_tagged("tool_call", _json(call["function"])) for call in message.pop("tool_calls", ())]
            written.append({**message, "content": "\n".join(filter(None, [message["content"], *calls]))})
    return written


def _tagged(tag: str, text: str) -> str:
    return f"<{tag}>\n{text}\n</{tag}>"


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
