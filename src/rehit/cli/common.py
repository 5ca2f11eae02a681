"""What the commands share: settings, the store, and output."""

import argparse
import json
import os
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from rehit.core.errors import ConfigError, StoreError
from rehit.settings.cache import folder_of, read_config
from rehit.settings.gateway import Settings
from rehit.settings.sources import build, fields_of, suggestion
from rehit.stores.tiered.store import TieredStore

if TYPE_CHECKING:
    from rich.progress import Progress

DEFAULT_CONFIG = "rehit.toml"
_PREFIX = "setting_"  # keeps a setting apart from a command's own flag of the same name
OTHER_VARIABLES = {
    "REHIT_CONFIG": "the settings file, as --config",
    "REHIT_SECRET": "the key of the tenant hash; a Redis store requires it",
    "REHIT_ADMIN_TOKEN": "the dashboard's and admin routes' token; generated if unset",
    "REHIT_ENCRYPTION_KEY": "the keys that encrypt the store",
    "REHIT_RUN_ID": "the run's name, which child processes inherit",
    "REHIT_DISABLE": "`1` turns every library cache off",
}


def add_setting_arguments(parser: argparse.ArgumentParser, names: Collection[str] | None = None) -> None:
    """Adds `--config` and the flags of the named settings. Without `names`, adds every setting's flag."""
    parser.add_argument("--config", metavar="FILE", help=f"the settings file (./{DEFAULT_CONFIG})")
    defaults = Settings()
    for field in fields_of(Settings):
        if field.flag is None or (names is not None and field.name not in names):
            continue
        metavar, text = field.flag
        text = text.format(default=getattr(defaults, field.name))
        add = partial(parser.add_argument, field.option, dest=_PREFIX + field.name, help=text)
        if not metavar:
            add(action=argparse.BooleanOptionalAction)
        elif field.is_list:
            add(action="extend", nargs="+", metavar=metavar)
        else:
            add(metavar=metavar)


def add_store_arguments(parser: argparse.ArgumentParser) -> None:
    add_setting_arguments(parser, ("store", "max_size"))


def config_file(args: argparse.Namespace) -> str | None:
    named = getattr(args, "config", None) or os.environ.get("REHIT_CONFIG")
    return named or (DEFAULT_CONFIG if Path(DEFAULT_CONFIG).is_file() else None)


def settings_from(args: argparse.Namespace) -> Settings:
    flags = {
        name.removeprefix(_PREFIX): value for name, value in vars(args).items() if name.startswith(_PREFIX)
    }
    if flags.get("store") == "":
        raise ConfigError("--store is empty; give a folder, memory or a Redis URL")
    path = config_file(args)
    return build(Settings, flags, os.environ, read_config(path) if path else {}, str(path))


def warn_of_mistyped_variables() -> None:
    known = [*OTHER_VARIABLES, *(field.variable for field in fields_of(Settings) if field.flag)]
    for name in os.environ:
        if name.startswith("REHIT_") and name not in known:
            print(f"rehit: the variable {name} is not a setting{suggestion(name, known)}", file=sys.stderr)


@contextmanager
def opened_store(
    args: argparse.Namespace, must_exist: bool = False, must_last: bool = False
) -> Iterator[TieredStore]:
    """Opens the store, and raises if it is broken. A request survives a broken store, but a command fails."""
    settings = settings_from(args)
    place = settings.store
    if must_last and place == "memory":
        raise ConfigError("a store in memory belongs to one process; give a folder or a Redis URL as --store")
    folder = folder_of(place)
    if must_exist and place and folder and not any(folder.glob("*.sqlite")):
        raise ConfigError(f"there is no store at {place}")
    with settings.open_store() as store:
        if store.problem:
            raise StoreError(store.problem)
        yield store


def store_name(place: str) -> str:
    """Returns the store's location for display, without a URL's password."""
    scheme, is_url, address = place.partition("://")
    if not is_url:
        return str(folder_of(place) or place)
    return f"{scheme}://{address.rpartition('@')[2].partition('?')[0]}"


def progress_bar(*columns: Any) -> "Progress":
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    return Progress(*columns, console=console, transient=True, disable=not console.is_terminal)


def print_json(value: object) -> None:
    print(json.dumps(msgspec.to_builtins(value), indent=2))


def print_result(args: argparse.Namespace, value: object, *lines: str) -> None:
    """Prints `value` under `--json`, and `lines` otherwise."""
    if args.json:
        print_json(value)
    else:
        print(*lines, sep="\n")
