"""The names under which logs hold a request and the facts about it, and a record of which were used."""

import re
from collections.abc import Collection

from rehit.files.rows import Row

QUESTIONS = "question prompt text query input instruction message content q body".split()
SAMPLING = ("temperature", "top_p", "max_tokens", "seed")
JSON_CELLS = {"tools": list, "response_format": dict}
DIALOGUES = ("turns", "history", "conversations", "conversation")
# Fields that describe a request and are not part of it, each with its aliases.
METADATA = {
    "time": (
        *("timestamp", "start_time", "request_created_at", "created_at", "started_at", "request_time"),
        *("datetime", "ts", "@timestamp", "created", "date"),
    ),
    "end_time": ("response_created_at", "ended_at"),
    "tenant": ("tenant_id",),
    "answer": ("response", "response_body", "completion", "output", "reply"),
    "label": ("intent",),
    "cost": ("cost_usd", "response_cost", "spend", "calculated_total_cost", "total_cost"),
    "seconds": ("latency_s", "latency_seconds"),
    "latency_ms": ("duration_ms", "delay_ms"),
    "input_length": ("input_tokens", "prompt_tokens"),
    "output_length": ("output_tokens", "completion_tokens"),
    "usage": ("usage_details",),
    "status": ("status_code", "response_status", "level"),
    "path": ("request_path",),
    "url": ("target_url",),
    "headers": (),
}
COLUMNS = {
    **METADATA,
    **dict.fromkeys((*QUESTIONS, *SAMPLING, *JSON_CELLS, *DIALOGUES, "messages", "context", "hash_ids"), ()),
    "question": ("questions", "user_query", "user_message", "user_prompt", "utterance"),
    "system": ("system_prompt",),
    "model": ("request_model", "provided_model_name", "model_name"),
    "request": ("request_body", "proxy_server_request", "request_json", "request_payload"),
    "parameters": ("model_parameters", "model_params", "invocation_params"),
}
# What a provider reads. Beside a time, an id or an answer, any other field is the log's own.
PARAMETERS = frozenset(
    (
        "model messages prompt input system instructions contents inputs documents query texts suffix "
        "temperature top_p top_k min_p seed n best_of stop stop_sequences max_tokens max_completion_tokens "
        "max_output_tokens min_tokens presence_penalty frequency_penalty repetition_penalty logit_bias "
        "logprobs top_logprobs echo tools tool_choice parallel_tool_calls functions function_call "
        "response_format text output_format output_config format options reasoning reasoning_effort thinking "
        "think verbosity modalities audio prediction stream stream_options previous_response_id dimensions "
        "encoding_format input_type web_search_options chat_template_kwargs guided_json guided_regex "
        "guided_choice structured_outputs grammar anthropic_version systemInstruction system_instruction "
        "generationConfig generation_config safetySettings toolConfig inferenceConfig "
        "additionalModelRequestFields"
    ).split()
)

_LOG_FIELD = re.compile(
    r"time|answer|status|parameters|method|latency|duration"
    r"|((custom|request|session|conversation|log|row)[_ ]?)?id",
    re.I,
)
_MAX_LISTED = 40


def is_log_row(names: Collection[str]) -> bool:
    """Whether a row is a line of a log, which has fields of its own, and not just a request's body."""
    return any(map(_LOG_FIELD.fullmatch, names))


class ColumnSurvey:
    """Notes what became of each of a file's columns, so that a report can say how the file was read."""

    def __init__(self) -> None:
        self.num_other_rows = 0  # such as a tracing tool's spans
        self.num_cut_rows = 0
        self._uses: dict[str, str] = {}
        self._last: object = None

    def note(self, row: Row, taken: Collection[str]) -> None:
        if (layout := (row.headings or tuple(row.fields), taken)) == self._last:
            return
        self._last = layout
        for name, heading in zip(row.fields, layout[0], strict=False):
            if name in taken:
                self._uses[heading] = "request"
            elif len(self._uses) < 10 * _MAX_LISTED:
                self._uses.setdefault(heading, "metadata" if name in METADATA else "unused")

    def summary(self) -> str:
        openings = {
            "request": "The request is taken from",
            "metadata": "Also read:",
            "unused": "Passed over:",
        }
        sentences = []
        for use, opening in openings.items():
            if names := [name[:60] for name, own in self._uses.items() if own == use]:
                more = f" and {len(names) - _MAX_LISTED} more" * (len(names) > _MAX_LISTED)
                sentences.append(f"{opening} {', '.join(names[:_MAX_LISTED])}{more}.")
        if self.num_other_rows:
            sentences.append(f"Rows that are not calls to a model: {self.num_other_rows:,}.")
        if self.num_cut_rows:
            sentences.append(
                f"Rows whose prompt LiteLLM cut short: {self.num_cut_rows:,}. Those that differ only in the "
                "missing part count as repeats; raise its MAX_STRING_LENGTH_PROMPT_IN_DB."
            )
        return " ".join(sentences)
