"""Lets a command work through a running gateway."""

import argparse
import json
import os
import urllib.error
import urllib.request
from collections.abc import Callable
from contextlib import suppress
from http.client import HTTPException
from typing import Any

from rehit.cli.common import add_store_arguments, opened_store, settings_from
from rehit.core.errors import ConfigError, RehitError
from rehit.gateway.admin_token import VARIABLE, admin_token, token_file
from rehit.stores.tiered.store import TieredStore
from rehit.upstreams.services import service_root

_TIMEOUT_SECONDS = 120


def add_target_arguments(parser: argparse.ArgumentParser) -> None:
    add_store_arguments(parser)
    parser.add_argument("--gateway", metavar="URL", help="ask this running gateway instead of the store")


def gateway_url(args: argparse.Namespace) -> str:
    """Returns `--gateway`, or else the address that the settings tell the gateway to listen on."""
    settings = settings_from(args)
    host = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
    url = args.gateway or f"http://{f'[{host}]' if ':' in host else host}:{settings.port}"
    if url.lower().startswith(("http://", "https://")):
        with suppress(ConfigError):
            return service_root(url)
    raise ConfigError("--gateway must be a URL such as http://127.0.0.1:8484, without a password or a query")


def target_url(args: argparse.Namespace) -> str | None:
    """Returns the gateway to ask, or None to open the store directly. A memory store needs its gateway."""
    return gateway_url(args) if args.gateway or settings_from(args).store == "memory" else None


def ask(
    args: argparse.Namespace,
    route: str,
    field: str,
    locally: Callable[[TieredStore], Any],
    body: object = None,
) -> Any:
    """Returns an admin route's reply or, with no gateway to ask, what `locally` makes of the store.

    A reply that lacks `field` is taken not to come from rehit.
    """
    if not (url := target_url(args)):
        with opened_store(args, must_exist=True) as opened:
            return locally(opened)
    request = urllib.request.Request(
        f"{url}/rehit/api/{route}", None if body is None else json.dumps(body).encode()
    )
    store = settings_from(args).store
    if os.environ.get(VARIABLE) or os.path.exists(token_file(store)):  # only a gateway makes a token
        request.add_unredirected_header("Authorization", f"Bearer {admin_token(store)}")
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # no proxy sees the token
    try:
        with opener.open(request, timeout=_TIMEOUT_SECONDS) as response:
            reply = _json_in(response.read())
    except urllib.error.HTTPError as error:
        if error.code == 401:
            raise RehitError(f"{url} refused the admin token; set {VARIABLE}, or give its --store") from None
        message = "this is not a rehit gateway"
        with suppress(KeyError, TypeError):
            message = _json_in(error.read())["error"]["message"]
        raise RehitError(f"{url} answered {error.code}: {message}") from None
    except TimeoutError:
        raise RehitError(f"{url} gave no answer in {_TIMEOUT_SECONDS} s, and may still be at work") from None
    except (OSError, ValueError, HTTPException) as error:
        raise RehitError(f"no gateway answers at {url}: {getattr(error, 'reason', error)}".strip()) from None
    if not isinstance(reply, dict) or field not in reply:
        raise RehitError(f"{url} answers, but is not a rehit gateway")
    return reply


def _json_in(body: bytes) -> Any:
    try:
        return json.loads(body)
    except ValueError:
        return None
