"""What Anthropic's APIs share: headers, errors, token counts and prompt caching."""

from collections.abc import Iterator
from typing import Any, ClassVar

from rehit.core.prices import Usage
from rehit.protocols.base import Api
from rehit.protocols.errors import ERROR_KINDS
from rehit.protocols.json_text import dumps
from rehit.protocols.prompt_cache import Path, PromptCache, ProviderRules
from rehit.protocols.usage import token_count


class AnthropicApi(Api):
    """The base of Anthropic's APIs."""

    key_header = "x-api-key"
    required_headers: ClassVar[tuple[tuple[str, str], ...]] = (("anthropic-version", "2023-06-01"),)
    end_user_fields = ("metadata.user_id",)

    def error_body(self, status: int, message: str) -> bytes:
        kind = ERROR_KINDS.get(status, "api_error" if status >= 500 else "invalid_request_error")
        return dumps({"type": "error", "error": {"type": kind, "message": message}, "request_id": None})

    def usage(self, counts: Any) -> Usage | None:
        """Anthropic's input count leaves out the tokens that the provider cached."""
        if not isinstance(counts, dict) or not ("input_tokens" in counts or "output_tokens" in counts):
            return None
        written_long = token_count(counts.get("cache_creation"), "ephemeral_1h_input_tokens")
        return Usage(
            input=token_count(counts, "input_tokens"),
            output=token_count(counts, "output_tokens"),
            cache_read=token_count(counts, "cache_read_input_tokens"),
            cache_write=max(0, token_count(counts, "cache_creation_input_tokens") - written_long),
            cache_write_long=written_long,
        )


class AnthropicPromptCache(PromptCache):
    rules = ProviderRules(300, 3600, 4, marks_the_end=False)

    def _blocks(self, body: dict[str, Any]) -> Iterator[tuple[Path, Any]]:
        """Each setting comes just before the first part of the prompt that changing it invalidates."""
        for index, tool in enumerate(self._listed(body.get("tools"))):
            yield ("tools", index), tool
        yield (), body.get("speed")
        for index, block in enumerate(self._listed(body.get("system"))):
            yield ("system", index), block
        yield (), [body.get(name) for name in ("tool_choice", "thinking", "output_config")]
        for index, turn in enumerate(body[self._turns_field]):
            yield from self._turn_blocks(index, turn) if isinstance(turn, dict) else [((), turn)]

    def _can_be_marked(self, path: Path, block: dict[str, Any]) -> bool:
        if path[0] == "tools":
            return "name" in block and not block.get("defer_loading")
        return super()._can_be_marked(path, block)

    def _mark(self, is_long: bool) -> dict[str, Any]:
        return {"cache_control": {"type": "ephemeral"} | ({"ttl": "1h"} if is_long else {})}
