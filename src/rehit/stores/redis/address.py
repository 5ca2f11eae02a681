"""A Redis URL: `redis[s][+cluster]://[user:password@]host[:port][,host[:port]…][/db][?option=value]`."""

import os
import re
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, unquote

from rehit.core.errors import ConfigError
from rehit.core.units import parse_duration

_URL = re.compile(
    r"(?P<scheme>[^:]+)://(?:(?P<login>[^?]*)@)?(?P<hosts>[^/?]*)(?:/(?P<db>[^?]*))?(?:\?(?P<query>.*))?",
    re.DOTALL,
)
_HOST = re.compile(r"(?:\[(?P<ip6>[0-9A-Fa-f:.]+)\]|(?P<name>[\w.-]+))(?::(?P<port>\d{1,5}))?", re.ASCII)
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
        """Without the password."""
        return "Redis at " + ",".join(f"{host}:{port}" for host, port in self.seeds)


def parse_address(url: str) -> Address:
    """No error repeats the URL, which may hold a password."""
    parts = _URL.fullmatch(url.strip())
    hosts = [_HOST.fullmatch(host) for host in parts["hosts"].split(",")] if parts else []
    seeds = [(host["ip6"] or host["name"], int(host["port"] or 6379)) for host in hosts if host]
    if not parts or len(seeds) != len(hosts) or not all(0 < port < 65536 for _, port in seeds):
        raise ConfigError(
            "a Redis URL looks like redis://:password@host:6379/0, with the password percent-encoded"
        )
    scheme = parts["scheme"].lower()
    is_cluster, uses_tls = scheme.endswith("+cluster"), scheme.startswith("rediss")
    if len(seeds) > 1 and not is_cluster:
        raise ConfigError("several Redis hosts need redis+cluster://")
    database = (parts["db"] or "0").rstrip("/")
    if not (database.isascii() and database.isdigit()) or (is_cluster and int(database)):
        raise ConfigError("the path of a Redis URL is a database number, and a cluster has only 0")
    connection: dict[str, Any] = {"db": int(database)}
    if parts["login"]:
        user, colon, password = parts["login"].partition(":")
        user, password = (user, password) if colon else ("", user)
        connection |= {"username": unquote(user) or None, "password": unquote(password)}

    options = dict(parse_qsl(parts["query"] or "", keep_blank_values=True))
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
