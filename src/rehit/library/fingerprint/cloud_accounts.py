"""Whose AWS or Google credentials a client holds, in terms that outlast a signature or an access token.

Whatever cannot be established here is left to the short-lived token. That costs hits, and shares nothing.
"""

import functools
import importlib
import weakref
from contextlib import suppress
from typing import Any, NamedTuple

# Where the versions of Anthropic's SDK keep the boto3 sessions that sign for its clients.
_ANTHROPIC_SIGNERS = (
    "anthropic._cloud_clients.aws._auth",
    "anthropic.lib.bedrock._auth",
    "anthropic.lib.aws._auth",
)

_key_proofs: "weakref.WeakKeyDictionary[Any, str]" = weakref.WeakKeyDictionary()


class Account(NamedTuple):
    name: str  # an access key id, a role or a service account's address
    proof: str  # what tells it from a caller who only claims that name


def aws_credentials_of(client: Any) -> list[Any]:
    """The botocore credentials that a client of boto3 or of Anthropic's SDK may have signed with."""
    if hasattr(type(client), "_get_credentials"):
        return list(filter(None, [client._get_credentials()]))
    if not hasattr(client, "aws_secret_key") or getattr(client, "api_key", None):
        return []
    # The SDK remembers a session by these arguments, in this order.
    arguments = {"profile": getattr(client, "aws_profile", None), "region": client.aws_region}
    arguments |= {
        name: getattr(client, name) for name in ("aws_access_key", "aws_secret_key", "aws_session_token")
    }
    return list(filter(None, (getter(**arguments).get_credentials() for getter in _session_getters())))


@functools.cache
def _session_getters() -> list[Any]:
    getters = []
    for name in _ANTHROPIC_SIGNERS:
        with suppress(ImportError, AttributeError):
            getters.append(importlib.import_module(name)._get_session)
    return getters


def aws_account(credentials: Any, keys: Any) -> Account:
    """`keys` are the frozen credentials. Keys that botocore renews count as the role that they are for."""
    account_id = getattr(keys, "account_id", None)
    renew = getattr(credentials, "_refresh_using", None)
    if not (account_id and renew) or credentials.method == "env":  # a variable may name any account
        return Account(keys.access_key, keys.secret_key)
    fetcher = getattr(renew, "__self__", None)
    role = getattr(fetcher, "_role_arn", None) or getattr(fetcher, "_role_name", None)
    terms = {**getattr(fetcher, "_assume_kwargs", {}), "RoleSessionName": None}  # such as a session policy
    return Account(role or account_id, repr((account_id, credentials.method, sorted(terms.items()))))


def google_credentials_of(client: Any) -> Any:
    """The google-auth credentials of a google-genai API client or of Anthropic's clients, or None."""
    holders = (client, *(part for name, part in vars(client).items() if "cred" in name))
    found = (getattr(holder, name, None) for holder in holders for name in ("credentials", "_credentials"))
    return next((credentials for credentials in found if hasattr(credentials, "quota_project_id")), None)


def google_account(credentials: Any) -> Account | None:
    """None for a bare access token, and for credentials that do not say whose they are."""
    if refresh_token := getattr(credentials, "refresh_token", None):
        return Account(refresh_token, str(getattr(credentials, "client_id", "")))
    address = getattr(credentials, "service_account_email", None)
    if not isinstance(address, str) or "@" not in address:  # a VM's is "default" until its first token
        return None
    if (source := getattr(credentials, "_source_credentials", None)) is not None:
        impersonator = google_account(source)
        return Account(address, repr(impersonator)) if impersonator else None
    acting_as = [getattr(credentials, name, None) for name in ("_subject", "_audience")]
    return Account(address, repr((acting_as, _key_proof(credentials))))


def _key_proof(credentials: Any) -> str:
    """A key file can state any address and sign its own tokens, so the private key counts too."""
    if (signer := getattr(credentials, "signer", None)) is None:
        return ""
    if signer not in _key_proofs:
        _key_proofs[signer] = signer.sign(b"rehit tenant").hex()
    return _key_proofs[signer]
