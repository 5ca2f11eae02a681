"""Tenants that share answers because the configuration says so."""

import hashlib
import logging
import re
from collections.abc import Sequence
from typing import NamedTuple

from rehit.core.entry import ANONYMOUS
from rehit.core.errors import ConfigError
from rehit.pipeline.options import Group
from rehit.pipeline.request.credentials import Credentials, bare, secret_value

log = logging.getLogger("rehit")

_TENANT = re.compile(r"[0-9a-f]{32}")
_DIGEST = re.compile(r"sha256:[0-9a-f]{64}")


class Callers:
    """A set of callers, written without a credential in the clear.

    Each is `env:VARIABLE`, `sha256:DIGEST`, a tenant id, `anonymous`, or `*` for all who bring a credential.
    """

    def __init__(self, names: Sequence[str], setting: str) -> None:
        self._names = {_resolved(name, setting) for name in names}

    def include(self, tenant: str, credentials: Credentials) -> bool:
        return (bool(credentials) and "*" in self._names) or self.name(tenant, credentials)

    def name(self, tenant: str, credentials: Credentials) -> bool:
        return tenant in self._names or any(
            digest_name(value) in self._names for _, value in credentials if bare(value)
        )


def digest_name(credential: str) -> str:
    """How a credential is written among `Callers`."""
    return "sha256:" + hashlib.sha256(bare(credential).encode("utf-8", "surrogateescape")).hexdigest()


def _resolved(name: str, setting: str) -> str:
    if name.startswith("env:"):
        return digest_name(secret_value(name, setting))
    if name in ("*", ANONYMOUS) or _TENANT.fullmatch(name) or _DIGEST.fullmatch(name.lower()):
        return name.lower()
    # The value is not repeated: it may be a credential.
    raise ConfigError(f"each of {setting} is env:VARIABLE, sha256:DIGEST, a tenant id, anonymous or *")


class Placement(NamedTuple):
    reads: tuple[str, ...]  # tenants to look in, in order; the first is the caller's own
    writes: tuple[str, ...]
    is_named: bool = False  # its group lists this very caller, and not only `*`


class Groups:
    def __init__(self, groups: Sequence[Group]) -> None:
        for group in groups:
            if group.contributors and not group.private:
                log.warning("Group %s is not private, so all its members write to its pool.", group.name)
        self._groups = [
            (
                group,
                Callers(group.members, f"the members of group {group.name}"),
                Callers(group.contributors, f"the contributors of group {group.name}"),
            )
            for group in groups
        ]

    def place(self, tenant: str, credentials: Credentials) -> Placement:
        """Where a caller's entries live. The first group that has the caller decides."""
        for group, members, contributors in self._groups:
            if not members.include(tenant, credentials):
                continue
            pool, is_named = f"group:{group.name}", members.name(tenant, credentials)
            if not group.private:
                return Placement((pool,), (pool,), is_named)
            contributes = contributors.include(tenant, credentials)
            return Placement((tenant, pool), (tenant, pool) if contributes else (tenant,), is_named)
        return Placement((tenant,), (tenant,))
