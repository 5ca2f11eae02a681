"""What OpenAI's APIs share: errors, token counts, harmless fields and prompt caching."""

import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

from rehit.core.prices import Usage
from rehit.protocols.base import Api
from rehit.protocols.errors import default_error
from rehit.protocols.prompt_cache import Path, PromptCache, ProviderRules
from rehit.protocols.usage import token_count

HARMLESS_FIELDS = frozenset(
    {"stream", "user", "safety_identifier", "metadata", "store", "service_tier"}
    | {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"}
)

_DEPLOYMENT = re.compile(r"/openai/deployments/([^/]+)/")


class OpenAiApi(Api):
    """The base of OpenAI's APIs, which Azure and most other servers speak too."""

    model_in_path = _DEPLOYMENT
    end_user_fields = ("safety_identifier", "user", "metadata.user_id")

    def with_model(self, path: str, model: str) -> str:
        """Azure chooses the model by the deployment in the path, whatever the body says."""
        return _DEPLOYMENT.sub(f"/openai/deployments/{quote(model, safe='')}/", path, count=1)

    def error_body(self, status: int, message: str) -> bytes:
        return default_error(status, message)

    def usage(self, counts: Any) -> Usage | None:
        """OpenAI's input count includes the tokens that the provider cached."""
        if not isinstance(counts, dict):
            return None
        if "prompt_tokens" in counts:
            prompt, output = token_count(counts, "prompt_tokens"), token_count(counts, "completion_tokens")
            details = counts.get("prompt_tokens_details")
        elif "input_tokens" in counts:
            prompt, output = token_count(counts, "input_tokens"), token_count(counts, "output_tokens")
            details = counts.get("input_tokens_details")
        elif "total_tokens" in counts:
            return Usage(input=token_count(counts, "total_tokens"))
        else:
            return None
        cached = token_count(details, "cached_tokens") or token_count(counts, "prompt_cache_hit_tokens")
        read = min(prompt, cached)
        written = min(prompt - read, token_count(details, "cache_write_tokens"))
        # Some servers count reasoning in the total alone; it is billed as output.
        output = max(output, token_count(counts, "total_tokens") - prompt)
        return Usage(prompt - read - written, output, read, written)


class OpenAiPromptCache(PromptCache):
    rules = ProviderRules(1800, 1800, 3, marks_the_end=True)

    def _blocks(self, body: dict[str, Any]) -> Iterator[tuple[Path, Any]]:
        settings = ("prompt_cache_key", "tools", "response_format", "text", "instructions")
        yield (), [body.get(name) for name in settings]
        turns = body.get(self._turns_field)
        for index, turn in enumerate(turns if isinstance(turns, list) else ()):
            if isinstance(turn, dict) and turn.get("role") not in (None, "assistant"):
                yield from self._turn_blocks(index, turn)
            else:
                yield (), turn

    def _mark(self, is_long: bool) -> dict[str, Any]:
        return {"prompt_cache_breakpoint": {"mode": "explicit"}}
