"""The settings of a store."""

import time
from collections.abc import Callable, Mapping

import msgspec

from rehit.core.entry import Layer
from rehit.core.errors import ConfigError

DEFAULT_MAX_BYTES = 1_000_000_000
MAX_ENTRY_BYTES = 256_000_000  # under what SQLite and Redis take in one value

_DEFAULT_SHARES: Mapping[str, float] = {Layer.ANSWER: 2}


class StoreOptions(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    max_bytes: int = DEFAULT_MAX_BYTES
    uses_stored_limit: bool = False  # no limit was stated, so the store's own goes before `max_bytes`
    memory_bytes: int = 64_000_000  # of the memory tier in each process; 0 turns it off
    eviction: str = "auto"
    layer_shares: dict[str, float] = {}  # weights by which layers divide a full store; see `share_of`
    tenant_max_bytes: int | None = None  # the quota of every tenant that `tenant_quotas` does not name
    tenant_quotas: dict[str, int] = {}
    compress: bool = False
    secret: str | None = None  # None reads REHIT_SECRET
    encryption_key: str | None = None  # None reads REHIT_ENCRYPTION_KEY; "new,old" while rotating
    clock: Callable[[], float] = time.time

    def __post_init__(self) -> None:
        positive: dict[str, float | None] = {
            "the store's size limit": self.max_bytes,
            "the tenant quota": self.tenant_max_bytes,
            **{f"the quota of the tenant {name!r}": quota for name, quota in self.tenant_quotas.items()},
            **{f"the share of the layer {name!r}": share for name, share in self.layer_shares.items()},
        }
        for name, amount in positive.items():
            if amount is not None and not 0 < amount < 1e18:
                raise ConfigError(f"{name} must be above 0, not {amount!r}")
        if self.memory_bytes < 0:
            raise ConfigError(f"the memory tier's size must be 0 or more, not {self.memory_bytes!r}")
        layers = [value for name, value in vars(Layer).items() if name.isupper() and isinstance(value, str)]
        for layer in self.layer_shares.keys() - layers:
            raise ConfigError(f"{layer!r} is not a layer; shares can be given to {', '.join(layers)}")

    def __repr__(self) -> str:
        hidden = ("secret", "encryption_key")
        shown = (f"{name}={getattr(self, name)!r}" for name in self.__struct_fields__ if name not in hidden)
        return f"StoreOptions({', '.join(shown)})"

    def share_of(self, layer: str) -> float:
        return self.layer_shares.get(layer) or _DEFAULT_SHARES.get(layer, 1)

    def quota_of(self, tenant: str) -> int | None:
        return self.tenant_quotas.get(tenant, self.tenant_max_bytes)

    def largest_entry(self, tenant: str) -> int:
        return min(self.max_bytes, self.quota_of(tenant) or self.max_bytes, MAX_ENTRY_BYTES)
