"""A Redis URL: `redis[s][+cluster]://[user:password@]host[:port][,host[:port]…][/db][?option=value]`."""

import os
import re
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, quote

from rehit.core.errors import ConfigError
from rehit.core.extras import needs_extra
from rehit.core.units import parse_duration

with needs_extra("redis", "A Redis store"):
    from redis.connection import parse_url

_TLS_FILES = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
_OPTIONS = ("prefix", "timeout", *_TLS_FILES, "ssl_cert_reqs", "ssl_check_hostname")

Endpoint = tuple[str, int]


class Address(NamedTuple):
    seeds: list[Endpoint]
    is_cluster: bool
    uses_tls: bool
    prefix: str
    timeout_seconds: float
    connection: dict[str, Any]  # arguments of redis-py's connections

    def __repr__(self) -> str:
        """Leaves out the password."""
        return "Redis at " + ",".join(f"{host}:{port}" for host, port in self.seeds)


def parse_address(url: str) -> Address:
    """redis-py parses each host's URL; the host list and the options are rehit's own.

    No error repeats the URL, which may hold a password.
    """
    scheme, _, rest = url.strip().partition("://")
    location, _, query = rest.partition("?")
    login, _, location = location.rpartition("@")
    hosts, _, database = location.partition("/")
    login = quote(login if ":" in login else f":{login}", safe=":%")  # a lone word is the password
    try:
        servers = [parse_url(f"redis://{login}@{host}") for host in hosts.split(",")]
        seeds = [(server["host"], server.get("port", 6379)) for server in servers]
    except (KeyError, ValueError):
        seeds = []
    if not (seeds and all(port for _, port in seeds) and re.fullmatch(r"[\w.:,\[\]-]+", hosts, re.ASCII)):
        raise ConfigError(
            "a Redis URL looks like redis://:password@host:6379/0, with the password percent-encoded"
        )
    is_cluster, uses_tls = scheme.lower().endswith("+cluster"), scheme.lower().startswith("rediss")
    if len(seeds) > 1 and not is_cluster:
        raise ConfigError("several Redis hosts need redis+cluster://")
    database = database.rstrip("/") or "0"
    if not (database.isascii() and database.isdigit()) or (is_cluster and int(database)):
        raise ConfigError("the path of a Redis URL is a database number, and a cluster has only 0")
    connection = {"db": int(database), **{name: servers[0].get(name) for name in ("username", "password")}}

    options = dict(parse_qsl(query, keep_blank_values=True))
    for name in options.keys() - _OPTIONS:
        raise ConfigError(f"{name!r} is not an option of a Redis URL; they are {', '.join(_OPTIONS)}")
    prefix = options.pop("prefix", "rehit")
    if not re.fullmatch(r"[\w.:-]+", prefix, re.ASCII):
        raise ConfigError(f"a Redis prefix is made of letters, digits and . : _ -, not {prefix!r}")
    timeout = parse_duration(options.pop("timeout", "250ms"), "the Redis timeout")
    if not timeout:
        raise ConfigError("the Redis timeout must be above 0")
    if options and not uses_tls:
        raise ConfigError(f"{next(iter(options))} needs TLS: use rediss:// or rediss+cluster://")
    return Address(seeds, is_cluster, uses_tls, prefix, timeout, connection | _tls_arguments(options))


def _tls_arguments(options: dict[str, str]) -> dict[str, Any]:
    for name in _TLS_FILES:
        if name in options and not os.path.isfile(options[name]):
            raise ConfigError(f"{name} in the Redis URL is {options[name]!r}, which is not a file")
    if options.get("ssl_cert_reqs", "required") not in ("required", "none"):
        raise ConfigError("ssl_cert_reqs in the Redis URL must be required or none")
    arguments: dict[str, Any] = dict(options)
    if "ssl_check_hostname" in options:
        arguments["ssl_check_hostname"] = options["ssl_check_hostname"].lower() not in ("false", "no", "0")
    return arguments
