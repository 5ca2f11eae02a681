"""The settings of `rehit warm`."""

import math

import msgspec

from rehit.pipeline.options import PipelineOptions
from rehit.replay.warm.off_peak import Window


class WarmOptions(msgspec.Struct, frozen=True, kw_only=True):
    gateway: str
    pipeline: PipelineOptions = PipelineOptions()
    api_key: str = ""
    key_header: str = ""  # if empty, the header that the request's API uses
    model: str = ""
    tenant: str = ""  # whose requests to take from a log that has several tenants; `all` takes everyone's
    encoding: str | None = None
    num_follow_ups: int = 2
    window: Window | None = None
    concurrency: int = 4
    per_second: float = math.inf
    max_requests: float = math.inf  # these three count only what goes upstream
    max_tokens: float = math.inf
    max_money: float = math.inf
