"""Finds a request's credentials, and names them without revealing them."""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from urllib.parse import unquote_plus

from rehit.core.entry import ANONYMOUS, INTERNAL_TAG, USER_TAG
from rehit.core.errors import ConfigError
from rehit.core.keys import fingerprint

_ACCOUNT_HEADERS = frozenset(
    {"openai-organization", "openai-project", "anthropic-workspace-id", "anthropic-user-profile-id"}
)
_SECRET_NAME = re.compile("key|token|auth|secret|cookie")
# Set anew by load balancers and bot filters, so they say nothing of who is calling.
_PER_CALL_COOKIES = frozenset(
    {"__cf_bm", "_cfuvid", "__cflb", "cf_clearance", "awsalb", "awsalbcors", "awsalbtg", "awsalbtgcors"}
    | {"awselb", "awselbcors", "arraffinity", "arraffinitysamesite", "gclb", "gcilb", "ingresscookie"}
    | {"applicationgatewayaffinity", "applicationgatewayaffinitycors", "aslbsa", "aslbsacors"}
)
_SCHEME = re.compile(r"^(bearer|basic|token|api-key) +", re.IGNORECASE)

Credentials = list[tuple[str, str]]  # where each was found, and its value


def names_credential(name: str, extra: Collection[str] = ()) -> bool:
    """Whether a lower-case header or query name says who is calling."""
    if name in _ACCOUNT_HEADERS or name in extra:
        return True
    return _SECRET_NAME.search(name) is not None and "idempoten" not in name


def is_signature(credential: str) -> bool:
    return credential.startswith("AWS4-")


def split_query(query_string: str, extra: Collection[str] = ()) -> tuple[str, Credentials]:
    """The query string less its credentials, and those credentials."""
    public, credentials = [], []
    for field in filter(None, query_string.split("&")):
        name, _, value = field.partition("=")
        name = unquote_plus(name).lower()
        if names_credential(name, extra):
            credentials.append((f"?{name}", unquote_plus(value, errors="surrogateescape")))
        else:
            public.append(field)
    return "&".join(public), credentials


def header_credentials(headers: Mapping[str, str], extra: Collection[str] = ()) -> Credentials:
    credentials: Credentials = []
    for name, value in headers.items():
        if name == "cookie":
            credentials += _cookies(value)
        elif names_credential(name, extra):
            credentials.append((name, value))
    return credentials


def _cookies(header: str) -> Iterator[tuple[str, str]]:
    for cookie in header.split(";"):
        name, _, value = cookie.strip().partition("=")
        if (name or value) and name.lower() not in _PER_CALL_COOKIES:
            yield f"cookie {name}", value


def bare(credential: str) -> str:
    """`sk-1` for both `sk-1` and `Bearer sk-1`."""
    return _SCHEME.sub("", credential.strip())


def secret_value(text: str, setting: str) -> str:
    """`env:NAME` keeps a secret out of the file and the process list."""
    if not text.startswith("env:"):
        return text
    value = os.environ.get(text[4:], "").strip()
    if not value:
        raise ConfigError(f"{setting} names the variable {text[4:]}, which is not set")
    return value


def tenant_of(secret: bytes, credentials: Credentials) -> str:
    if not credentials:
        return ANONYMOUS
    # A stable sort by name: which of two values of one name comes first can matter to the upstream.
    ordered = sorted(credentials, key=lambda credential: credential[0])
    return fingerprint(secret, "tenant", *(part for credential in ordered for part in credential))


def credential_tag(secret: bytes, credential: str) -> str:
    """Marks all that a credential's requests leave, in whichever tenant, so that it can be erased."""
    return f"{INTERNAL_TAG}credential:{fingerprint(secret, 'credential', bare(credential))}"


def user_tag(secret: bytes, user: str) -> str:
    """Marks all that an end user's requests leave, under whichever credential, so that it can be erased."""
    return f"{USER_TAG}{fingerprint(secret, 'user', user)}"
