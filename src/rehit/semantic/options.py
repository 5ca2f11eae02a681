"""The semantic cache's settings. Importing this loads no model and no NumPy."""

from typing import Any

import msgspec

from rehit.core.errors import ConfigError

UPSTREAM = "upstream:"  # prefixes a model that is called through the upstream, with the caller's credentials
AUTO_JUDGE = "auto"
LOCAL_JUDGE = "local"


class SemanticOptions(msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    enabled: bool = False
    max_error: float = 0.02  # wrong semantic hits ÷ semantic hits, kept for each tenant
    tenant_max_error: dict[str, float] = {}
    similarity: float | None = None  # a fixed cosine threshold in place of the budget
    faq_similarity: float = 0.8  # for pinned rows, unless `similarity` is set
    audit_rate: float = 0.05
    embedder: Any = ""  # a name, or from Python a function of a list of texts
    judge: Any = AUTO_JUDGE  # a name, or from Python a function of a question and two answers
    judge_false_yes: float = 0.05  # how often a judge model passes a wrong answer
    projection: str = ""  # a file from `rehit calibrate` or federated training
    seed: int | None = None  # seeds the random choice of audits

    def __post_init__(self) -> None:
        _check_share("max-error", self.max_error)
        for tenant, budget in self.tenant_max_error.items():
            _check_share(f"max-error of tenant {tenant}", budget)
        _check_share("faq-similarity", self.faq_similarity, example=0.9)
        _check_share("audit-rate", self.audit_rate, example=0.05)
        _check_share("judge-false-yes", self.judge_false_yes, example=0.05)
        if self.similarity is not None:
            _check_share("similarity", self.similarity, example=0.9)
        elif self.audit_rate == 0:
            raise ConfigError("A budget cannot be kept without audits: raise audit-rate, or set similarity")
        for name, value in (("embedder", self.embedder), ("judge", self.judge)):
            if not isinstance(value, str) and not callable(value):
                raise ConfigError(f"{name} must be a name or a function, not {value!r}")
            if value == UPSTREAM:
                raise ConfigError(f"{name} must name a model, as in {UPSTREAM}MODEL")
        if (
            isinstance(self.judge, str)
            and self.judge not in (AUTO_JUDGE, LOCAL_JUDGE)
            and ":" not in self.judge
        ):
            raise ConfigError(
                f"judge must be {AUTO_JUDGE}, {LOCAL_JUDGE}, {UPSTREAM}MODEL, module:function or "
                f"file.py:function, not {self.judge!r}"
            )

    @property
    def has_judge_model(self) -> bool:
        return bool(upstream_model(self.judge)) or (self.judge == AUTO_JUDGE and self.enabled)

    @property
    def has_judge_function(self) -> bool:
        return self.judge not in (AUTO_JUDGE, LOCAL_JUDGE) and not upstream_model(self.judge)

    def budget_of(self, tenant: str) -> float:
        return self.tenant_max_error.get(tenant, self.max_error)


def upstream_model(setting: object) -> str:
    """The model in `upstream:MODEL`; empty for any other setting."""
    return setting[len(UPSTREAM) :] if isinstance(setting, str) and setting.startswith(UPSTREAM) else ""


def _check_share(name: str, value: object, example: float = 0.02) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= 1:
        raise ConfigError(f"{name} must be a number from 0 to 1, such as {example}, not {value!r}")
