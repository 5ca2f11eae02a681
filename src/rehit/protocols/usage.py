"""Each provider's token counts, in rehit's one vocabulary."""

from typing import Any

from rehit.core.prices import Usage


def openai_usage(usage: Any) -> Usage | None:
    """Chat, completions, embeddings and Responses: the input count includes what the provider cached."""
    if not isinstance(usage, dict):
        return None
    if "prompt_tokens" in usage:
        prompt, output = _count(usage, "prompt_tokens"), _count(usage, "completion_tokens")
        details = usage.get("prompt_tokens_details")
    elif "input_tokens" in usage:
        prompt, output = _count(usage, "input_tokens"), _count(usage, "output_tokens")
        details = usage.get("input_tokens_details")
    elif "total_tokens" in usage:
        return Usage(input=_count(usage, "total_tokens"))
    else:
        return None
    read = min(prompt, _count(details, "cached_tokens") or _count(usage, "prompt_cache_hit_tokens"))
    written = min(prompt - read, _count(details, "cache_write_tokens"))
    # Some servers count reasoning in the total alone; it is billed as output.
    output = max(output, _count(usage, "total_tokens") - prompt)
    return Usage(prompt - read - written, output, read, written)


def anthropic_usage(usage: Any) -> Usage | None:
    """Messages: what the provider cached comes on top of the input count."""
    if not isinstance(usage, dict) or not ("input_tokens" in usage or "output_tokens" in usage):
        return None
    written_long = _count(usage.get("cache_creation"), "ephemeral_1h_input_tokens")
    return Usage(
        input=_count(usage, "input_tokens"),
        output=_count(usage, "output_tokens"),
        cache_read=_count(usage, "cache_read_input_tokens"),
        cache_write=max(0, _count(usage, "cache_creation_input_tokens") - written_long),
        cache_write_long=written_long,
    )


def input_tokens(usage: Usage) -> int:
    return usage.total - usage.output


def _count(counts: Any, name: str) -> int:
    value = counts.get(name) if type(counts) is dict else None
    return int(value) if type(value) in (int, float) and 0 < value < 1e15 else 0  # type: ignore[arg-type,operator]
