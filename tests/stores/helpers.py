import base64
import subprocess
import time

from rehit.core.entry import FOREVER, Entry

SECRET = "a secret for tests"
OLD_KEY, NEW_KEY = (base64.urlsafe_b64encode(bytes([byte]) * 32).decode() for byte in (1, 2))


class Clock:
    """The real time, plus whatever a test skips."""

    def __init__(self):
        self.skipped = 0.0

    def __call__(self):
        return time.time() + self.skipped


def entry(key, value=b"value", *, clock=time.time, ttl=None, **fields):
    now = clock()
    until = FOREVER if ttl is None else now + ttl
    defaults = {"layer": "answer", "created_at": now, "fresh_until": until, "keep_until": until}
    return Entry(key=key, value=value, **defaults | fields)


def sized(key, size=1000, **fields):
    return entry(key, bytes(size - entry("", b"").size), **fields)


def keys_in(entries):
    return sorted(found.key for found in entries if found)


def files_of(folder):
    """Read by another process: closing a file here would drop this one's SQLite locks on it."""
    return subprocess.run(["cat", *folder.iterdir()], capture_output=True, check=False).stdout
