"""POST …/completions"""

from collections.abc import Iterable
from typing import Any

from rehit.core.prices import Usage
from rehit.protocols.base import ParsedRequest, Resemblance
from rehit.protocols.canonical import COMMON_SHAPERS
from rehit.protocols.conversation import Content
from rehit.protocols.openai.choices import ChoicesApi, ended_choice
from rehit.protocols.openai.expectations import expectations
from rehit.protocols.text import is_blank
from rehit.protocols.usable import Choice, Expectations


class CompletionsApi(ChoicesApi):
    """OpenAI's legacy completions, which continue a text."""

    name = "completions"
    route = "/completions"
    is_chat = False
    prompt_field = "prompt"
    harmless = frozenset({"stream", "user"})
    shapers = COMMON_SHAPERS
    reply_kind = chunk_kind = "text_completion"

    def recognises(self, body: dict[str, Any]) -> Resemblance:
        return Resemblance.NONE if "input" in body else Resemblance.SHAPE

    def question_body(self, model: str, question: str) -> dict[str, Any]:
        return {"model": model, "prompt": question}

    def _has_shape(self, fields: dict[str, Any]) -> bool:
        return type(fields.get("prompt")) in (str, list)

    def _labelled_turns(self, fields: dict[str, Any]) -> Iterable[tuple[str, Any]]:
        # A list holds token ids or several prompts, and is no conversation.
        return [("prompt", {"content": fields.get("prompt"), "role": "user"})]

    def _num_choices(self, request: dict[str, Any]) -> int:
        prompt = request.get("prompt")
        is_batch = type(prompt) is list and bool(prompt) and type(prompt[0]) is not int
        return super()._num_choices(request) * (len(request["prompt"]) if is_batch else 1)

    def _is_empty(self, choice: dict[str, Any]) -> bool:
        return is_blank(choice.get("text"))

    def _pieces(self, choice: dict[str, Any]) -> list[dict[str, Any]] | None:
        return [choice]

    def _expectations(self, fields: dict[str, Any]) -> Expectations:
        return expectations(
            {"max_tokens": 16} | fields, []
        )  # this API has a limit unless the caller lifts it

    def _choices(self, reply: dict[str, Any]) -> list[Choice]:
        return [ended_choice(choice, choice["text"], []) for choice in reply["choices"]]

    def _content(self, reply: dict[str, Any]) -> Content:
        reasons = [choice["finish_reason"] for choice in reply["choices"]]
        return Content(
            text="\n".join(choice["text"] for choice in reply["choices"]),
            refused="content_filter" in reasons,
            num_choices=len(reasons),
        )

    def _reply(
        self, query: ParsedRequest, name: str, text: str, created: int, usage: Usage
    ) -> dict[str, Any]:
        choice = {"index": 0, "text": text, "logprobs": None, "finish_reason": "stop"}
        return self._envelope(query, f"cmpl-{name}", created, usage) | {"choices": [choice]}
