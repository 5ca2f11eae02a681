"""The fields by which the gateway tells vLLM, and rehit's connector inside it, whose request this is.

vLLM shares its own prefix cache only among requests with one `cache_salt`, so the salt stands for the tenant
and namespace alone. Tags differ between requests that should share pages, and do not fit in a salt's 128
characters. So the whole scope travels signed in `vllm_xargs`, which vLLM accepts with or without a connector.
"""

import hmac
from collections.abc import Mapping
from typing import Any

import msgspec

from rehit.core.entry import Scope
from rehit.core.keys import fingerprint

_PREFIX = "rehit1-"
_ARGUMENT = "rehit_scope"


def vllm_fields(secret: bytes, scope: Scope, body: Mapping[str, Any], epoch: str = "") -> dict[str, Any]:
    """The fields to set in a request's `body`. The client's own salt and `vllm_xargs` still apply.

    A new `epoch` gives a new salt, which puts all that vLLM holds for the tenant out of reach.
    """
    own_salt, own_arguments = repr(body.get("cache_salt") or ""), body.get("vllm_xargs")
    salt = _PREFIX + fingerprint(secret, "cache salt", scope.tenant, scope.namespace, epoch, own_salt)
    text = msgspec.json.encode(scope).decode()
    signed = f"{fingerprint(secret, 'scope', salt, text)} {text}"
    arguments = own_arguments if isinstance(own_arguments, dict) else {}
    return {"cache_salt": salt, "vllm_xargs": {**arguments, _ARGUMENT: signed}}


def scope_of(secret: bytes, salt: str | None, arguments: Mapping[str, Any] | None) -> Scope | None:
    """The scope that the gateway sent. A request that did not come through a gateway is anonymous.

    None means a gateway's request whose scope is missing or signed with another secret: no purge could find
    its pages, so none may be stored.
    """
    if not salt or not salt.startswith(_PREFIX):
        return Scope()
    signature, _, text = str((arguments or {}).get(_ARGUMENT, "")).partition(" ")
    expected = fingerprint(secret, "scope", salt, text)
    is_signed = signature.isascii() and hmac.compare_digest(signature, expected)
    return msgspec.json.decode(text, type=Scope) if is_signed else None
