"""Opens a store by its location: a folder, `memory`, a Redis URL, or a scheme that a package adds."""

import logging
import os
import re
import secrets
from contextlib import suppress
from pathlib import Path

from rehit.core.errors import ConfigError, StoreError
from rehit.core.eviction.registry import policy_class
from rehit.core.loading import entry_point_names, load_entry_point
from rehit.stores.base import Store
from rehit.stores.encryption import Keyring
from rehit.stores.identity import WrongSecretError, private_token, secret_from
from rehit.stores.options import StoreOptions
from rehit.stores.records import RecordCodec
from rehit.stores.tiered.store import TieredStore

logger = logging.getLogger("rehit")

ENTRY_POINTS = "rehit.stores"

_REDIS_SCHEMES = ("redis", "rediss", "redis+cluster", "rediss+cluster")
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://")


def default_folder() -> Path:
    from platformdirs import user_cache_path

    return user_cache_path("rehit")


def open_store(location: str | Path | None = None, options: StoreOptions | None = None) -> TieredStore:
    """Open the store at a location. None means the user's cache folder.

    A wrong setting, secret or key raises ConfigError. A store that merely fails opens degraded, and recovers.
    """
    options = options or StoreOptions(uses_stored_limit=True)
    policy_class(options.eviction)
    secret_text = _setting(options.secret, "REHIT_SECRET")
    key_text = _setting(options.encryption_key, "REHIT_ENCRYPTION_KEY")
    codec = RecordCodec(Keyring(key_text) if key_text else None, options.compress)
    if location == "memory":
        from rehit.stores.memory import MemoryStore

        secret = secret_from(secret_text or secrets.token_urlsafe(32))
        return TieredStore(MemoryStore(options), options, secret, codec)
    if isinstance(location, str) and (url := _URL.match(location)):
        return _open_url(location, url[1].lower(), options, secret_text, codec)
    if location == "":
        raise ConfigError("the store must be a folder, `memory` or a Redis URL, not an empty text")
    folder = default_folder() if location is None else Path(location).expanduser().absolute()
    return _open_folder(folder, options, secret_text, codec)


def _setting(given: str | None, variable: str) -> str:
    return (os.environ.get(variable, "") if given is None else given).strip()


def _open_folder(folder: Path, options: StoreOptions, secret_text: str, codec: RecordCodec) -> TieredStore:
    from rehit.stores.sqlite.store import SqliteStore

    if os.path.isfile(folder):
        raise ConfigError(f"the store must be a folder, and {folder} is a file")
    secret_file = folder / "secret"
    is_generated, had_file = not secret_text, os.path.exists(secret_file)
    if is_generated:
        try:
            secret_text = private_token(secret_file)
        except OSError:  # opening the store will hit the same error and report it
            secret_text = secrets.token_urlsafe(32)

    def keep_secret() -> None:
        if is_generated and private_token(secret_file, secret_text) != secret_text:
            raise StoreError(f"{secret_file} has changed; restart to use it")

    secret = secret_from(secret_text)
    backing = SqliteStore(folder, options, secret, codec, keep_secret)
    try:
        with suppress(StoreError):
            backing.open()
    except WrongSecretError:
        if is_generated and not had_file:
            secret_file.unlink(missing_ok=True)
        raise
    return TieredStore(backing, options, secret, codec, folder)


def _open_url(
    url: str, scheme: str, options: StoreOptions, secret_text: str, codec: RecordCodec
) -> TieredStore:
    is_redis = scheme in _REDIS_SCHEMES
    factory = _open_redis if is_redis else load_entry_point(ENTRY_POINTS, scheme, f"the store {scheme}://")
    if factory is None:
        known = ", ".join(f"{name}://" for name in (*_REDIS_SCHEMES, *entry_point_names(ENTRY_POINTS)))
        raise ConfigError(f"{scheme}:// is not a kind of store. Use a folder, `memory`, or one of {known}")
    if not secret_text:
        raise ConfigError(
            f"A {scheme}:// store needs REHIT_SECRET, the same in every process that shares it. "
            "Make one with: openssl rand -hex 32"
        )
    secret = secret_from(secret_text)
    backing = factory(url, options, secret, codec)
    if not isinstance(backing, Store):
        raise ConfigError(f"the entry point for {scheme}:// must return a rehit.stores.base.Store")
    return TieredStore(backing, options, secret, codec)


def _open_redis(url: str, options: StoreOptions, secret: bytes, codec: RecordCodec) -> Store:
    from rehit.stores.redis.store import RedisStore

    backing = RedisStore(url, options, secret, codec)
    if options.eviction not in ("auto", "lru"):
        logger.warning(
            "A Redis store always evicts by LRU. The policy %s applies only to an engine's KV pool.",
            options.eviction,
        )
    with suppress(StoreError):
        backing.open()
    return backing
