"""Lets a command work through a running gateway's admin routes."""

import argparse
import json
import urllib.error
import urllib.request
from typing import Any

from rehit.cli.common import add_store_arguments, settings_from
from rehit.core.errors import RehitError
from rehit.gateway.token import admin_token


def add_target_arguments(parser: argparse.ArgumentParser) -> None:
    add_store_arguments(parser)
    parser.add_argument("--gateway", metavar="URL", help="ask this running gateway, and not the store itself")


def gateway_url(args: argparse.Namespace) -> str | None:
    """A store in memory can only be reached through its gateway."""
    if args.gateway:
        return str(args.gateway).rstrip("/").removesuffix("/v1")
    settings = settings_from(args)
    return f"http://127.0.0.1:{settings.port}" if settings.store == "memory" else None


def ask(args: argparse.Namespace, url: str, route: str, body: object = None) -> Any:
    if not url.startswith(("http://", "https://")):
        raise RehitError(f"--gateway must be an http:// or https:// URL, not {url!r}")
    request = urllib.request.Request(
        f"{url}/rehit/api/{route}", None if body is None else json.dumps(body).encode()
    )
    request.add_unredirected_header("Authorization", f"Bearer {admin_token(settings_from(args).store)}")
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # no proxy sees the token
    try:
        with opener.open(request, timeout=120) as response:
            return json.load(response)
    except urllib.error.HTTPError as error:
        if error.code == 401:
            raise RehitError(
                f"{url} refused the admin token; set REHIT_ADMIN_TOKEN, or give its --store"
            ) from None
        raise RehitError(f"{url} answered {error.code}: {_message(error.read())}") from None
    except (OSError, ValueError) as error:
        raise RehitError(f"no gateway answers at {url}: {getattr(error, 'reason', error)}") from None


def _message(body: bytes) -> str:
    try:
        return str(json.loads(body)["error"]["message"])
    except (ValueError, KeyError, TypeError):
        return "this is not a rehit gateway"
