"""`rehit export`: writes the store to a JSON Lines file."""

import argparse
import gzip
import os
import sys
import tempfile
from pathlib import Path
from typing import BinaryIO, cast

from rehit.admin.transfer import export_store
from rehit.cli.common import add_store_arguments, opened_store, print_result
from rehit.core.errors import InputError
from rehit.stores.tiered.store import TieredStore


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="compressed if it ends in .gz; `-` is standard output")
    add_store_arguments(parser)


def run(args: argparse.Namespace) -> None:
    with opened_store(args, must_exist=True, must_last=True) as store:
        if args.file == "-":
            export_store(store, sys.stdout.buffer)
            return
        path = Path(args.file)
        try:
            if _is_own_file(store, path):
                raise InputError(f"{path} is one of the store's own files; export to another name")
            count = _write(store, path)
        except OSError as error:
            raise InputError(f"cannot write {args.file}: {error.strerror}") from None
    text = f"Exported {count:,} entries to {args.file}. A purge does not reach this file."
    print_result(args, {"exported": count}, text)


def _is_own_file(store: TieredStore, path: Path) -> bool:
    real = path.resolve()
    is_inside = store.folder is not None and real.parent == Path(store.folder).resolve()
    return is_inside and (real.name in ("secret", "admin-token") or ".sqlite" in real.name)


def _write(store: TieredStore, path: Path) -> int:
    """Writes the export, readable only by its owner. An earlier file is replaced only on success."""
    if path.exists() and not path.is_file():
        with path.open("wb") as device:
            return export_store(store, device)
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}-")
    try:
        is_packed = path.suffix.lower() == ".gz"
        with open(descriptor, "wb") as file, gzip.GzipFile("", "wb", 6, file) if is_packed else file as out:
            count = export_store(store, cast(BinaryIO, out))
        os.replace(draft, path)
        return count
    finally:
        Path(draft).unlink(missing_ok=True)
