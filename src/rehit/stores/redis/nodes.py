"""Sends commands to the node that owns each shard, and never waits twice for a node that has failed.

redis-py's cluster client would rediscover the cluster inside a failing call, a timeout for each node. Here a
call fails at once, and `restore_failed` does the waiting in the background.
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from rehit.core.errors import ConfigError, StoreError
from rehit.core.extras import needs_extra
from rehit.stores.redis.address import Address, Endpoint

with needs_extra("redis", "A Redis store"):
    from redis import exceptions
    from redis.connection import Connection, SSLConnection
    from redis.crc import key_slot

Command = Sequence[str | bytes | float]

_LONG_TIMEOUT_FACTOR = 12  # writes and purges may take this many times a read's timeout
_NODE_FAULTS = (exceptions.ClusterDownError, exceptions.ReadOnlyError, exceptions.MovedError)


class Node:
    """One Redis server and its idle connections. After a failure, calls fail at once."""

    def __init__(self, endpoint: Endpoint, address: Address) -> None:
        self.endpoint = endpoint
        self.fault: str | None = None
        self._address = address
        self._idle: dict[tuple[int, bool], list[Connection]] = {}  # by process id and `long_timeout`
        self._blocked: dict[int, tuple[Command, Connection]] = {}  # by process id

    def call(self, commands: Sequence[Command], long_timeout: bool = False) -> list[Any]:
        """One round trip. A command that failed gives a StoreError in its place."""
        if self.fault:
            return [StoreError(self.fault)] * len(commands)
        try:
            replies = self.exchange(commands, long_timeout)
        except (exceptions.RedisError, OSError) as error:
            self.fail(error)
            return [StoreError(self.describe(error))] * len(commands)
        for index, reply in enumerate(replies):
            if isinstance(reply, Exception):
                replies[index] = StoreError(self.describe(reply))
                if isinstance(reply, _NODE_FAULTS):
                    self.fail(reply)
        return replies

    def exchange(self, commands: Sequence[Command], long_timeout: bool = False) -> list[Any]:
        idle = self._idle.setdefault((os.getpid(), long_timeout), [])
        connection = self._take(idle) or self._connect(long_timeout)
        replies = []
        try:
            connection.send_packed_command(connection.pack_commands(commands), check_health=False)
            for _ in commands:
                try:
                    replies.append(connection.read_response())
                except exceptions.ResponseError as error:
                    replies.append(error.with_traceback(None))
        except BaseException:
            connection.disconnect()
            raise
        idle.append(connection)
        return replies

    def is_still_blocked(self, command: Command) -> bool:
        """Keeps a blocking command waiting on a connection of its own. False once it has any reply."""
        waiting, connection = self._blocked.pop(os.getpid(), (None, None))
        try:
            if self.fault or (connection and waiting and not connection.can_read() and waiting != command):
                raise exceptions.ConnectionError("the wait is out of date")
            connection = connection or self._connect(long_timeout=False)
            if not waiting:
                connection.send_packed_command(connection.pack_commands([command]), check_health=False)
            has_reply = connection.can_read()
            if has_reply:
                connection.read_response()
        except (exceptions.RedisError, OSError):
            if connection:
                connection.disconnect()
            return False
        self._blocked[os.getpid()] = (() if has_reply else command, connection)
        return not has_reply

    def fail(self, error: Exception) -> None:
        self.fault = self.describe(error)
        self.close()

    def describe(self, error: Exception) -> str:
        if isinstance(error, exceptions.MovedError) and not self._address.is_cluster:
            raise ConfigError(f"{self._address} is part of a cluster; use redis+cluster://")
        return f"Redis at {self.endpoint[0]}:{self.endpoint[1]}: {error}"

    def close(self) -> None:
        if blocked := self._blocked.pop(os.getpid(), None):
            blocked[1].disconnect()
        for idle in list(self._idle.values()):
            with suppress(IndexError):
                while True:
                    idle.pop().disconnect()

    def _take(self, idle: list[Connection]) -> Connection | None:
        while True:
            try:
                connection = idle.pop()
            except IndexError:
                return None
            with suppress(exceptions.RedisError, OSError):  # the server may have closed it meanwhile
                if not connection.can_read():
                    return connection
            connection.disconnect()

    def _connect(self, long_timeout: bool) -> Connection:
        timeout = self._address.timeout_seconds * (_LONG_TIMEOUT_FACTOR if long_timeout else 1)
        kind: type[Connection] = SSLConnection if self._address.uses_tls else Connection
        return kind(
            host=self.endpoint[0],
            port=self.endpoint[1],
            protocol=2,
            socket_timeout=timeout,
            socket_connect_timeout=timeout,
            socket_read_size=1 << 16,
            **self._address.connection,
        )


class Nodes:
    """Routes commands to the node that owns each shard. `keys` has one key per shard, for its hash slot."""

    def __init__(self, address: Address, keys: Sequence[str]) -> None:
        self._address, self._keys = address, keys
        self._known = {seed: Node(seed, address) for seed in address.seeds}
        first = self._known[address.seeds[0]]
        first.fault = f"{address} is not connected"
        self.owners = [first] * len(keys)

    @property
    def fault(self) -> str | None:
        return next((node.fault for node in self.owners if node.fault), None)

    def one_shard_each(self) -> list[int]:
        """One shard for each node, for commands that must reach every node."""
        return list({node: shard for shard, node in enumerate(self.owners)}.values())

    def attempt(self, commands: Sequence[tuple[int, Command]], long_timeout: bool = False) -> list[Any]:
        """Replies in the order of the (shard, command) pairs, with a StoreError for each that failed."""
        owners = self.owners
        by_node: dict[Node, list[int]] = {}
        for index, (shard, _) in enumerate(commands):
            by_node.setdefault(owners[shard], []).append(index)
        replies: list[Any] = [None] * len(commands)
        for node, indexes in by_node.items():
            for index, reply in zip(
                indexes, node.call([commands[i][1] for i in indexes], long_timeout), strict=True
            ):
                replies[index] = reply
        return replies

    def run(self, commands: Sequence[tuple[int, Command]], long_timeout: bool = True) -> list[Any]:
        """As `attempt`, but any failure is raised."""
        replies = self.attempt(commands, long_timeout)
        for reply in replies:
            if isinstance(reply, StoreError):
                raise StoreError(str(reply))
        return replies

    def restore_failed(self) -> None:
        """If a node has failed, find who owns each shard now, and whether it answers."""
        if not self.fault:
            return
        if self._address.is_cluster:
            self._discover()
        for shard in self.one_shard_each():
            if (node := self.owners[shard]).fault:
                self._probe(node, ("EXISTS", self._keys[shard]))

    def close(self) -> None:
        for node in list(self._known.values()):
            node.close()

    def _probe(self, node: Node, command: Command) -> Any:
        try:
            (reply,) = node.exchange([command])
        except (exceptions.AuthenticationError, exceptions.AuthenticationWrongNumberOfArgsError) as error:
            reply = ConfigError(node.describe(error) + " (check the user and password in the store's URL)")
        except (exceptions.RedisError, OSError) as error:
            reply = error
        if not isinstance(reply, Exception):
            node.fault = None
            return reply
        node.fail(reply)
        if isinstance(reply, ConfigError):
            node.fault = str(reply)
            raise reply
        if "cluster support disabled" in str(reply):
            raise ConfigError(f"{self._address} is not a cluster; use redis://")
        return None

    def _discover(self) -> None:
        for asked in sorted(self._known.values(), key=lambda node: node.fault is not None):
            fault = asked.fault
            ranges = self._probe(asked, ("CLUSTER", "SLOTS"))
            asked.fault = asked.fault or fault  # it answers, but may not serve keys yet
            owners = [self._owner(key, ranges or (), asked) for key in self._keys]
            if all(owners):
                self.owners = [node for node in owners if node]
                return
            if ranges is not None:
                asked.fault = f"{self._address}: some of the cluster's slots have no node"

    def _owner(self, key: str, ranges: Sequence[Any], asked: Node) -> Node | None:
        slot = key_slot(key.encode())
        for first, last, *members in ranges:
            if first <= slot <= last:
                # Replicas are remembered too: they can say who took over.
                endpoints = [
                    ((host or b"").decode() or asked.endpoint[0], port) for host, port, *_ in members
                ]
                for endpoint in endpoints:
                    if endpoint not in self._known:
                        self._known = {**self._known, endpoint: Node(endpoint, self._address)}
                return self._known[endpoints[0]]
        return None
