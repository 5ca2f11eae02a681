"""Renders a chat in the model's own template. A template that knows no tools gets generic wording."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple, NoReturn

from jinja2 import Template, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from rehit.core.errors import ConfigError, InputError
from rehit.engine.pages.index import common_length
from rehit.engine.text.calls import CallFormat, to_json

Message = dict[str, Any]

# A list, so that even a model that knows no tools can tell when it has made its last call.
GENERIC_FORMAT = CallFormat(
    opening='<tool_call>[{"name": "',
    middle='", "arguments": ',
    closing="}]</tool_call>",
    separator='}, {"name": "',
)

_TOOLS_NOTE = (
    "You have access to the following tools:\n<tools>\n{}\n</tools>\n\n"
    "If you need a tool, reply in exactly this format:\n{}\nOtherwise, answer in words."
)
_RESULTS_NOTE = "\n\nIf that is enough, answer my question in words."
_SCHEMA_NOTE = "Give your answer as JSON that fits this schema: {}"
_QUESTION = {"role": "user", "content": "?"}
_ARGUMENTS = {"probe": 1}


class Chat(NamedTuple):
    """All that a template shows to the model."""

    messages: list[Message]
    tools: Sequence[dict[str, Any]] = ()  # in OpenAI's form
    schema: dict[str, Any] | None = None  # of the answer
    variables: Mapping[str, Any] = {}  # the request's `chat_template_kwargs`


class ChatTemplate:
    """A model's Jinja template. It gets no clock, since a cached answer must not depend on the date."""

    def __init__(self, sources: dict[str, str], named_tokens: dict[str, Any], ends: Sequence[str]) -> None:
        """`sources` has a `default` and perhaps a `tool_use` template. `ends` spell the end tokens."""
        self._default = _compile(sources["default"])
        self._for_tools = _compile(sources["tool_use"]) if "tool_use" in sources else self._default
        self._fixed = named_tokens | {"add_generation_prompt": True}
        self._ends = ends

    @cached_property
    def call_format(self) -> CallFormat:
        """The model's own format, read off sample calls that its template renders, or the generic one."""
        one = self._render_calls("first_probe")
        arguments = re.escape(to_json(_ARGUMENTS))
        if not (parts := re.fullmatch(rf"\s*(\S.*)first_probe(.+?){arguments}(.*)", one, re.DOTALL)):
            return GENERIC_FORMAT
        between = re.search(
            f"{arguments}(.+)second_probe", self._render_calls("first_probe", "second_probe"), re.DOTALL
        )
        return CallFormat(parts[1], parts[2], parts[3].rstrip(), between[1] if between else None)

    def render(self, chat: Chat) -> str:
        if taken := chat.variables.keys() & {"messages", "tools", *self._fixed}:
            raise InputError(f"chat_template_kwargs may not set {min(taken)!r}")
        messages, tools, notes = chat.messages, chat.tools, []
        uses_tools = bool(tools) or any("tool_calls" in each or each["role"] == "tool" for each in messages)
        if uses_tools and self.call_format is GENERIC_FORMAT:
            if tools:
                example = GENERIC_FORMAT.write([{"name": "function_name", "arguments": {"key": "value"}}])
                notes.append(_TOOLS_NOTE.format("\n".join(map(to_json, tools)), example))
            messages, tools, uses_tools = _spell_out_tools(messages), (), False
        if chat.schema:
            notes.append(_SCHEMA_NOTE.format(to_json(chat.schema)))
        if notes:
            messages = self._with_note(messages, "\n\n".join(notes))
        variables = {"messages": messages, **({"tools": tools} if tools else {}), **chat.variables}
        try:
            return (self._for_tools if uses_tools else self._default).render(variables | self._fixed)
        except (TemplateError, TypeError, ValueError, ArithmeticError) as error:
            raise InputError(f"the model's chat template refuses these messages: {error}") from error

    def _with_note(self, messages: list[Message], note: str) -> list[Message]:
        first, *rest = messages
        if first["role"] == "system":
            return [first | {"content": f"{first['content']}\n\n{note}"}, *rest]
        with suppress(TemplateError):  # some templates refuse a system message, and some drop it
            system = {"role": "system", "content": note}
            if note in self._default.render(self._fixed, messages=[system, _QUESTION]):
                return [system, *messages]
        return [first | {"content": f"{note}\n\n{first['content']}"}, *rest]

    def _render_calls(self, *names: str) -> str:
        """What the template writes for a turn of these calls, without the frame that every answer has."""
        schema = {"type": "object", "properties": {"probe": {"type": "integer", "description": ""}}}
        tools = [
            {"type": "function", "function": {"name": name, "description": "", "parameters": schema}}
            for name in names
        ]
        calls = [
            {"id": call_id(index), "type": "function", "function": {"name": name, "arguments": _ARGUMENTS}}
            for index, name in enumerate(names)
        ]
        variables = self._fixed | {"tools": tools, "add_generation_prompt": False}
        try:
            plain, calling = (
                self._for_tools.render(variables, messages=[_QUESTION, {"role": "assistant", **answer}])
                for answer in ({"content": "plain"}, {"content": "", "tool_calls": calls})
            )
        except (TemplateError, TypeError):
            return ""
        frame = calling[: common_length(plain, calling)]
        turn = calling[len(frame) :]
        for end in self._ends:
            turn = turn.partition(end)[0]
        return turn if names[0] in frame else ""  # a template must also show the tools themselves


def call_id(number: int) -> str:
    """The id that a template sees. Mistral's templates demand nine letters and digits."""
    return f"call{number:05}"


def _spell_out_tools(messages: list[Message]) -> list[Message]:
    """Calls become the assistant's text, and each run of results becomes one user message."""
    plain: list[Message] = []
    for is_result, run in groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            results = (f"The tool returned: {message['content']}" for message in run)
            plain.append({"role": "user", "content": "\n".join(results) + _RESULTS_NOTE})
            continue
        for message in map(dict, run):
            if calls := message.pop("tool_calls", None):
                message["content"] += GENERIC_FORMAT.write(call["function"] for call in calls)
            plain.append(message)
    return plain


def _compile(source: str) -> Template:
    def refuse(message: str) -> NoReturn:
        raise TemplateError(message)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.globals["raise_exception"] = refuse
    environment.filters["tojson"] = to_json
    source = re.sub(r"(\{%-?\s*)generation\b", r"\1if true", source)  # these tags only mark text for training
    try:
        return environment.from_string(re.sub(r"(\{%-?\s*)endgeneration\b", r"\1endif", source))
    except TemplateError as error:
        raise ConfigError(f"the model's chat template is not valid: {error}") from error
