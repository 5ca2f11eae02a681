"""Renders a conversation with a chat template, and finds the assistant's words in the result."""

import re
from typing import Any

import msgspec

from rehit.core.errors import ConfigError
from rehit.training.dataset.chat.abilities import Abilities
from rehit.training.dataset.chat.formats import Conversation, Message
from rehit.training.dataset.encoding import Document, Spans
from rehit.training.dataset.tokenizer import TokenizerSpec

_MARKS_ANSWERS = re.compile(r"\{%-?\s*generation\s*-?%\}")
_PLACEHOLDER = "\ue000"


class ChatRenderer:
    """Turns conversations into documents in which only the assistant's turns count in the loss."""

    def __init__(self, spec: TokenizerSpec, template: str | None) -> None:
        from transformers.utils.chat_template_utils import render_jinja_template

        default = template or spec.chat_template
        if not default:
            raise ConfigError(
                "The rows are conversations, but the tokenizer has no chat template. Pass --chat-template"
            )
        self._template, self._tool_template = default, template or spec.tool_template or default
        self._render_jinja, self._special_tokens = render_jinja_template, spec.special_tokens
        added = msgspec.json.decode(spec.pipeline).get("added_tokens", [])
        specials = sorted((re.escape(token["content"]) for token in added), key=len, reverse=True)
        self._end_of_turn = re.compile(rf"(?:\s*(?:{'|'.join(specials)}))?" if specials else "")
        self._abilities = Abilities.of(lambda conversation: self._render(*conversation)[0])

    def render(self, conversation: Conversation) -> Document:
        """A ValueError says what is wrong with the conversation."""
        messages, tools = self._abilities.fit(conversation)
        turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        learned = [index for index in turns if messages[index].get("weight") != 0]
        if not learned:
            raise ValueError("the conversation has no assistant message to learn from")
        text, marked = self._render(messages, tools)
        if marked and learned == turns:
            return Document(text, marked)
        return Document(text, [self._answer(text, messages, index, tools) for index in learned])

    def _render(self, messages: list[Message], tools: Any, is_prompt: bool = False) -> tuple[str, Spans]:
        from jinja2 import TemplateSyntaxError

        template = self._tool_template if tools else self._template
        is_marked = bool(_MARKS_ANSWERS.search(template))
        try:
            texts, spans = self._render_jinja(
                [messages],
                tools=tools or None,
                chat_template=template,
                return_assistant_tokens_mask=is_marked,
                add_generation_prompt=is_prompt,
                **self._special_tokens,
            )
        except TemplateSyntaxError as error:
            raise ConfigError(
                f"The chat template is not valid Jinja, at line {error.lineno}: {error}"
            ) from None
        except Exception as error:  # a template raises whatever its expressions do
            raise ValueError(f"the chat template refuses the conversation: {error}") from None
        return texts[0], spans[0] if is_marked else []

    def _answer(self, text: str, messages: list[Message], index: int, tools: Any) -> tuple[int, int]:
        """The span of one assistant turn in `text`, from the end of its prompt to the end of the turn."""
        if index:
            prompt = self._render(messages[:index], tools, is_prompt=True)[0]
            so_far = text if index == len(messages) - 1 else self._render(messages[: index + 1], tools)[0]
            has_header = prompt != self._render(messages[:index], tools)[0]
            if has_header and so_far.startswith(prompt) and text.startswith(so_far):
                return len(prompt), len(so_far)
        # Some templates write a turn differently once others follow it. Then the answer is what changes
        # when it is taken out, with the special token that closes it.
        blanked = {"role": "assistant", "content": _PLACEHOLDER}
        other = self._render([*messages[:index], blanked, *messages[index + 1 :]], tools)[0]
        if other == text:
            raise ValueError(f"the chat template leaves out message {index + 1}")
        start = _shared_length(text, other)
        end = len(text) - _shared_length(text[start:][::-1], other[start:][::-1])
        closing = self._end_of_turn.match(text, end)
        return start, closing.end() if closing else end


def _shared_length(first: str, second: str) -> int:
    differences = (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
