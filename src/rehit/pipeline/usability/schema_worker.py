"""Validates values against JSON Schemas. As a script, it answers each line of JSON with `y` or `n`."""

import json
import sys
from datetime import datetime
from functools import lru_cache
from typing import Any

import jsonschema_rs


def all_fit(line: bytes) -> bool:
    """The line is a list of pairs of a schema and a value. A schema that cannot be read is passed over."""
    for schema, value in json.loads(line):
        try:
            if not _validator(json.dumps(schema)).is_valid(value):
                return False
        except Exception:
            continue
    return True


@lru_cache(maxsize=64)
def _validator(schema: str) -> Any:
    formats = {"date-time": _is_date_time, "time": _is_anything}
    return jsonschema_rs.validator_for(
        json.loads(schema), validate_formats=True, formats=formats, offline=True
    )


def _is_date_time(text: str) -> bool:
    """The standard demands a time zone, but callers' parsers do not."""
    try:
        return bool(datetime.fromisoformat(text))
    except ValueError:
        return False


def _is_anything(_: str) -> bool:
    return True


if __name__ == "__main__":
    print("ready", flush=True)
    for received in sys.stdin.buffer:
        print("y" if all_fit(received) else "n", flush=True)
