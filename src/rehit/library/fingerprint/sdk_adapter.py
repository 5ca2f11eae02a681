"""What rehit reads of the private attributes of SDK clients, to tell which service and account they use.

The SDKs have no public way to say. So every attribute counts in a key unless it
is known to be harmless, and a credential that a later SDK adds or renames is never left out.
"""

import os
import weakref
from functools import cached_property
from typing import Any

from rehit.library.fingerprint import UnstableValueError, value_digest
from rehit.library.fingerprint.cloud_accounts import (
    aws_account,
    aws_credentials_of,
    google_account,
    google_credentials_of,
)
from rehit.library.fingerprint.values import without_addresses
from rehit.library.notices import warn

# Stored keys depend on the order of these two lists.
_COUNTED_AS_TEXT = (
    *("api_key", "auth_token", "organization", "project", "_custom_headers", "_custom_query"),
    *("_azure_ad_token", "aws_access_key", "aws_profile", "project_id", "access_token"),
)
_COUNTED_BY_VALUE = (  # these may be functions, whose text says nothing
    *("admin_api_key", "_api_key_provider", "workload_identity"),
    *("_token_cache", "_credential_headers"),
)
# These say how to send a request, or follow from the base URL or from a credential above.
_HARMLESS = """
    max_retries timeout _timeout _version _platform _idempotency_header _on_retry _on_call_finished
    _open_telemetry _lazy_tracer _otel webhook_secret webhook_key websocket_base_url
    _base_url _configured_base_url _unchosen_base_url _data_residency region aws_region
    _api_version _azure_deployment _azure_endpoint _workload_identity_auth _custom_auth
    aws_secret_key aws_session_token
""".split()
_KNOWN = frozenset({*_COUNTED_AS_TEXT, *_COUNTED_BY_VALUE, *_HARMLESS, "_client"})
_STOCK_HEADERS = ("accept", "accept-encoding", "connection", "user-agent")

_stand_ins: "weakref.WeakKeyDictionary[Any, dict[str, tuple[Any, bytes]]]" = weakref.WeakKeyDictionary()


def http_client_of(client: Any) -> Any:
    return getattr(client, "_client", None)


def modules_of(value: Any) -> set[str]:
    """The modules of a value's class and its bases, which tell its SDK without importing any."""
    return {base.__module__ for base in type(value).__mro__}


def clients_of_model(model: Any) -> dict[str, Any]:
    """The clients of a framework's model by attribute, including those that it builds on first use."""
    kind = type(model)
    lazy = [
        name for base in kind.__mro__ for name, item in vars(base).items() if type(item) is cached_property
    ]
    names = {*getattr(model, "__dict__", ()), *(getattr(model, "__pydantic_private__", None) or ()), *lazy}
    clients = {name: getattr(model, name) for name in sorted(names) if name.endswith("client")}
    return {name: client for name, client in clients.items() if client is not None}


def describe_client(value: Any) -> Any:
    """An SDK client's service and account, or None for any other value."""
    modules = modules_of(value)
    if modules & {"openai._base_client", "anthropic._base_client"} and hasattr(value, "base_url"):
        return _describe_stainless(value)
    if modules & {"openai._resource", "anthropic._resource"}:  # routes, such as `client.embeddings`
        if (client := http_client_of(value)) is None:
            raise UnstableValueError("an SDK client whose base URL cannot be read")
        return describe_client(client)
    if "ollama._client" in modules and (http := http_client_of(value)) is not None:
        return describe_http_client(http)
    if "botocore.client" in modules and hasattr(type(value), "_get_credentials"):
        bearer_key = os.environ.get("AWS_BEARER_TOKEN_BEDROCK")
        return value.meta.endpoint_url, value.meta.region_name, bearer_key or _aws_accounts(value)
    if "google.genai.client" in modules and (api := getattr(value, "_api_client", None)) is not None:
        options = api._http_options.model_dump(include={"base_url", "api_version", "headers", "extra_body"})
        return options, api.project, api.location, api.api_key, _google_account(api)
    return None


def describe_http_client(http: Any) -> tuple[str, list[tuple[str, Any]]]:
    """The base URL and the credentials of a client of httpx or httpx2."""
    settings = sorted(_http_settings(http).items())
    return str(http.base_url), [(name, _digest(http, name, setting)) for name, setting in settings if setting]


def _describe_stainless(value: Any) -> Any:
    # Anthropic's `organization` is a group of routes, which prints with its address.
    texts = [without_addresses(repr(getattr(value, name, None))) for name in _COUNTED_AS_TEXT]
    values = [(name, setting) for name in _COUNTED_BY_VALUE if (setting := getattr(value, name, None))]
    others = [(name, _digest(value, name, setting)) for name, setting in _other_settings(value)]
    if not getattr(value, "aws_access_key", None):  # the keys then come from the environment
        others += _aws_accounts(value)
    if hasattr(value, "access_token") and not value.access_token:
        others.append(_google_account(value))
    return str(value.base_url), [*texts, *values, *others]


def _aws_accounts(client: Any) -> list[Any]:
    try:
        return [
            tuple(aws_account(found, found.get_frozen_credentials())) for found in aws_credentials_of(client)
        ]
    except Exception as error:
        raise UnstableValueError(f"AWS credentials that cannot be read ({type(error).__name__})") from None


def _google_account(client: Any) -> Any:
    if (credentials := google_credentials_of(client)) is None:  # the SDK loads them on its first call
        return os.environ.get("GOOGLE_APPLICATION_CREDENTIALS")
    account = google_account(credentials)
    return tuple(account) if account else credentials.token or _digest(client, "credentials", credentials)


def _other_settings(client: Any) -> list[tuple[str, Any]]:
    """Whatever else could name an account, including the credentials of the client's `http_client`."""
    settings = {
        name: setting
        for name, setting in vars(client).items()
        if name not in _KNOWN
        and not isinstance(setting, bool | type)
        and not hasattr(setting, "quota_project_id")  # Google's credentials count by their account
        and not isinstance(getattr(type(client), name, None), cached_property)
        and http_client_of(setting) is not client  # a group of routes
    }
    if (http := http_client_of(client)) is not None:
        settings |= _http_settings(http)
    return [(name, setting) for name, setting in sorted(settings.items()) if setting]


def _http_settings(http: Any) -> dict[str, Any]:
    headers = [header for header in http.headers.multi_items() if header[0] not in _STOCK_HEADERS]
    return {
        "http_client.auth": http.auth,
        "http_client.headers": headers,
        "http_client.params": str(http.params),
    }


def _digest(client: Any, name: str, setting: Any) -> str | bytes:
    """A setting with no stable hash gets a random one, so only this client object reuses the results."""
    try:
        return value_digest(setting)
    except UnstableValueError:
        stand_ins = _stand_ins.setdefault(client, {})
    if name not in stand_ins or stand_ins[name][0] is not setting:
        stand_ins[name] = setting, os.urandom(16)
        warn(
            f"{type(client).__name__}.{name} may hold a credential and has no stable hash, so results are "
            "reused only with this client object."
        )
    return stand_ins[name][1]
