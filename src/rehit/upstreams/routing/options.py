"""The `[health_check]` table of rehit.toml."""

from typing import Annotated, Literal

import msgspec

Policy = Literal["cache-aware", "round-robin", "least-loaded"]


class HealthOptions(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The router probes each replica."""

    path: Annotated[str, msgspec.Meta(pattern=r"^/[!-~]*$")] = "/health"  # the route to probe
    interval: Annotated[float, msgspec.Meta(ge=0.01)] = 2.0  # seconds between probes
    timeout: Annotated[float, msgspec.Meta(gt=0)] = 5.0  # seconds to wait
