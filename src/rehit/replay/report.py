"""The results of a replay. `--json` prints these classes as they are."""

import msgspec

from rehit.replay.causes.findings import Causes


class Run(msgspec.Struct):
    policy: str
    capacity: int
    hit_rate: float
    cost_saved_rate: float | None = None  # the share of the cost of all requests; None where that is unknown


class Curves(msgspec.Struct):
    """Hit rate against size."""

    unit: str  # what a capacity counts
    ceiling: float
    runs: list[Run]
    belady: list[Run]
    note: str = ""  # how the runs were shortened, if they were


class LayerReport(msgspec.Struct, kw_only=True):
    """What one layer would save with no size limit."""

    name: str
    lookups: int
    hits: int
    hit_rate: float
    tokens_saved: int = 0
    money_saved: float | None = None
    seconds_saved: float | None = None
    wrong_hits: int | None = None  # semantic only, and only where the file says which answers are equal
    bytes_per_entry: int | None = None
    bypassed: dict[str, int] = {}
    hit_rate_by_ttl: dict[str, float] = {}
    curves: Curves | None = None
    note: str = ""


class Advice(msgspec.Struct):
    setting: str  # as in rehit.toml; empty for advice that is no setting
    value: str | bool
    reason: str


class Report(msgspec.Struct, kw_only=True):
    """A whole replay's results. `ceiling`, `runs` and `belady` repeat the figures of the main layer."""

    version: int = 1
    requests: int
    skipped_rows: int
    layer: str
    ceiling: float
    runs: list[Run]
    belady: list[Run]
    layers: list[LayerReport]
    causes: Causes | None  # None for a trace of blocks
    recommended: list[Advice]
    columns: list[str]  # for each file, which columns made the request and which were passed over
    notes: list[str]
