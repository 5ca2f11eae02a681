"""`rehit rekey`: encrypts every entry under the first encryption key."""

import argparse

from rehit.cli.common import add_store_arguments, opened_store, print_result
from rehit.core.errors import ConfigError
from rehit.stores.persistent import PersistentStore


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_store_arguments(parser)


def run(args: argparse.Namespace) -> None:
    with opened_store(args, must_exist=True) as store:
        if not isinstance(store.backing, PersistentStore):
            raise ConfigError("this store keeps nothing at rest that rehit could encrypt")
        count = store.backing.rekey()
    text = f"Encrypted {count:,} {'entry' if count == 1 else 'entries'}. Only the first key is needed now."
    print_result(args, {"encrypted": count}, text)
