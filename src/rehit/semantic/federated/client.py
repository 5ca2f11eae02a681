"""A client of federated training. It sends weights, a threshold and counts, and never a question."""

import socket
import time
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
import numpy as np

from rehit.core.errors import ConfigError, InputError, RehitError
from rehit.core.extras import needs_extra
from rehit.files.rows import excerpt
from rehit.semantic.calibration.training import best_threshold, held_out, scores_at, train
from rehit.semantic.embedders.factory import open_embedder
from rehit.semantic.embedders.projection import Projection
from rehit.semantic.pairs import Pair, embed_pairs
from rehit.semantic.vectors import Vectors

with needs_extra("federated", "Federated training"):
    from flwr.client import NumPyClient, start_client
    from grpc import RpcError

_CONNECT_SECONDS = 120

Values = dict[str, Any]


class Client(NumPyClient):
    def __init__(self, pairs: Sequence[tuple[str, str, bool]], embedder: Any = "", seed: int = 0) -> None:
        checked, model = list(map(_checked, pairs)), open_embedder(embedder)
        readable = [pair for pair in checked if model.reads_whole(pair.a) and model.reads_whole(pair.b)]
        if len({pair.same for pair in readable}) < 2:
            raise InputError("A client needs both pairs that are the same and pairs that are not")
        self._rng = np.random.default_rng(seed)
        self._space = model.space
        embedded = embed_pairs(readable, model)
        is_held = held_out(embedded.same, self._rng)
        self._training, self._tuning = embedded.select(~is_held), embedded.select(is_held)
        self.projection: Projection | None = None  # the latest shared weights, with this client's threshold

    def get_parameters(self, config: Values) -> list[Vectors]:
        return [np.eye(self._training.a.shape[1], dtype=np.float32)]

    def fit(self, parameters: list[Vectors], config: Values) -> tuple[list[Vectors], int, Values]:
        matrix = train(parameters[0], self._training, int(config["epochs"]), self._rng)
        return [matrix], len(self._training.same), {"space": msgspec.msgpack.encode(self._space)}

    def evaluate(self, parameters: list[Vectors], config: Values) -> tuple[float, int, Values]:
        cosines, same = self._tuning.cosines(Projection(self._space, parameters[0], 0.0)), self._tuning.same
        threshold = best_threshold(cosines, same)
        self.projection = Projection(self._space, parameters[0], threshold)
        return 1 - scores_at(cosines, same, threshold).f_half, len(same), {"threshold": threshold}

    def compressed(self, projection: Projection, dimensions: int) -> Projection:
        """Compresses the projection by PCA on this client's questions, and retunes the threshold locally."""
        projection = projection.compressed(np.concatenate([self._training.a, self._training.b]), dimensions)
        threshold = best_threshold(self._tuning.cosines(projection), self._tuning.same)
        return msgspec.structs.replace(projection, threshold=threshold)


def join(
    address: str,
    pairs: Sequence[tuple[str, str, bool]],
    *,
    embedder: Any = "",
    dimensions: int | None = None,
    root_certificates: bytes | None = None,
) -> Projection:
    """Take part in federated training. Returns the shared weights with this client's own threshold."""
    client = Client(pairs, embedder)
    projection = take_part(client, address, root_certificates)
    return client.compressed(projection, dimensions) if dimensions else projection


def take_part(client: Client, address: str, root_certificates: bytes | None = None) -> Projection:
    _wait_for_server(address)
    try:
        start_client(
            server_address=address,
            client=client.to_client(),
            root_certificates=root_certificates,
            insecure=root_certificates is None,
        )
    except RpcError as error:
        raise RehitError(f"The connection to the server at {address} failed: {error.details()}") from error
    if client.projection is None:
        raise RehitError(f"The server at {address} ended before this client had finished a round")
    return client.projection


def _checked(pair: object) -> Pair:
    match tuple(pair) if isinstance(pair, Iterable) else None:
        case (str(a), str(b), same) if same in (0, 1):
            return Pair(a, b, bool(same))
    raise InputError(f"A pair must be two texts and True or False, not {excerpt(pair, 120)}")


def _wait_for_server(address: str) -> None:
    """Flower's client gives up at once if the server is not listening yet."""
    host, _, port = address.rpartition(":")
    if not host or not port.isdigit():
        raise ConfigError(f"The server's address must be HOST:PORT, not {address!r}")
    deadline = time.monotonic() + _CONNECT_SECONDS
    while True:
        try:
            return socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
        except OSError as error:
            if time.monotonic() > deadline:
                raise RehitError(f"No server answered at {address}: {error}") from error
            time.sleep(0.1)
