"""What is particular to the logs of LiteLLM and Langfuse."""

from typing import Any

from rehit.files.rows import Row
from rehit.replay.rows.metadata import decoded, has_failed

_LANGFUSE_STEPS = frozenset("SPAN EVENT AGENT TOOL CHAIN RETRIEVER EVALUATOR GUARDRAIL".split())
_LITELLM_OWN = ("litellm_", "metadata", "proxy_server_request", "secret_fields", "provider_specific_header")
_LITELLM_REDACTED = b"redacted-by-litellm"
_LITELLM_CUT = b"litellm_truncated"
_NO_PROMPT = (
    "LiteLLM left the prompt out of this row. It logs prompts with store_prompts_in_spend_logs on and "
    "turn_off_message_logging off"
)


def is_other_step(row: Row) -> bool:
    """Whether the row is a Langfuse observation of something other than a call to a model."""
    kind = row.fields.get("type")
    return (
        isinstance(kind, str)
        and kind in _LANGFUSE_STEPS
        and bool(row.fields.keys() & {"traceId", "trace_id"})
    )


def is_refused_call(row: Row) -> bool:
    """LiteLLM logs a call that its proxy refused, as for a bad key, without the prompt."""
    fields = row.fields
    return (
        "call_type" in fields
        and has_failed(row)
        and not any(decoded(fields.get(name)) for name in ("request", "messages"))
    )


def is_cut(row: Row, body: bytes) -> bool:
    """LiteLLM drops the middle of each long text in its spend logs."""
    return "call_type" in row.fields and _LITELLM_CUT in body


def is_embedding(row: Row) -> bool:
    return any("embedding" in str(row.fields.get(name, "")).lower() for name in ("call_type", "type"))


def without_proxy_fields(row: Row, body: dict[str, Any]) -> dict[str, Any]:
    """LiteLLM's proxy adds its own notes to the body that it logs, and they differ on every call."""
    if "call_type" not in row.fields:
        return body
    return {name: value for name, value in body.items() if not name.startswith(_LITELLM_OWN)}


def check_has_prompt(row: Row, body: bytes) -> None:
    """Rows without their prompts would all look like one request."""
    if "call_type" in row.fields and (not body or _LITELLM_REDACTED in body):
        raise row.error(_NO_PROMPT)
