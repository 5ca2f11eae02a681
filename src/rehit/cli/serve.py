"""`rehit serve`: runs the gateway."""

import argparse
import asyncio
import logging
import os
import sys

import msgspec

from rehit.cli.common import (
    add_setting_arguments,
    config_file,
    print_result,
    settings_from,
    store_name,
    warn_of_mistyped_variables,
)
from rehit.engine.launch import follow_if_launched
from rehit.gateway import admin_token
from rehit.gateway.assembly import dry_run
from rehit.gateway.server import serve
from rehit.gateway.services import base_url_hint, replica_urls
from rehit.settings.gateway import Settings
from rehit.upstreams.services import service_root


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Each flag is also a key in rehit.toml and a REHIT_* variable. A flag beats both."
    parser.add_argument("--check", action="store_true", help="test the settings and the store, and exit")
    add_setting_arguments(parser, set(Settings.__struct_fields__) - {"cassette"})


def run(args: argparse.Namespace) -> None:
    warn_of_mistyped_variables()
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # on matrices this small, its threads only spin
    settings = settings_from(args)
    if args.check:
        asyncio.run(dry_run(settings))
        print_result(args, {"ok": True}, "The settings are valid, and the store opens.")
        return

    def announce(url: str) -> None:
        if args.json:
            print(msgspec.json.encode({"url": url}).decode(), flush=True)
        elif settings.log_format == "json":
            logging.getLogger("rehit").info("rehit is listening on %s", url)
        else:
            print(_banner(settings, url, config_file(args)), flush=True)

    if settings.model:
        follow_if_launched(settings.model, settings.engine_options())
        print(f"Loading {settings.model} (the first start also compiles for this CPU)", file=sys.stderr)
    serve(settings, announce)


def _banner(settings: Settings, url: str, config: str | None) -> str:
    variable = admin_token.VARIABLE
    kept_in = f"${variable}" if os.environ.get(variable) else admin_token.token_file(settings.store)
    services = settings.all_services()
    rows = [
        ("model", settings.model),
        ("base URL", f"{url}/v1" if settings.model and not settings.upstream else ""),
    ]
    for service in services:
        rows += [
            ("upstream", ", ".join(map(service_root, replica_urls(service)))),
            ("base URL", base_url_hint(service, url)),
        ]
    rows += [("store", store_name(settings.store)), ("settings", config or "")]
    rows.append(("dashboard", f"{url}/rehit/ (its token is in {kept_in})"))
    return "\n".join(
        [f"rehit is listening on {url}", *(f"  {name:<10} {text}" for name, text in rows if text)]
    )
