"""The server of federated training: it averages the clients' weights by their sizes, and their thresholds."""

from statistics import fmean
from typing import Any

import msgspec

from rehit.core.errors import ConfigError, RehitError
from rehit.core.extras import needs_extra
from rehit.semantic.embedders.projection import Projection
from rehit.semantic.records import Space
from rehit.semantic.vectors import Vectors

with needs_extra("federated", "Federated training"):
    from flwr.common import parameters_to_ndarrays
    from flwr.server import ServerConfig, start_server
    from flwr.server.strategy import FedAvg

_ROUND_SECONDS = 600


class MeanCache(FedAvg):
    """A Flower strategy. After each round, `projection` is what a new user would start from."""

    def __init__(self, clients: int, epochs: int = 1) -> None:
        super().__init__(
            min_available_clients=clients,
            min_fit_clients=clients,
            min_evaluate_clients=clients,
            on_fit_config_fn=lambda _: {"epochs": epochs},
            fit_metrics_aggregation_fn=lambda _: {},
        )
        self.projection: Projection | None = None
        self._fitted: tuple[Space, Vectors] | None = None

    def aggregate_fit(self, server_round: int, results: list[Any], failures: list[Any]) -> Any:
        spaces = [msgspec.msgpack.decode(result.metrics["space"], type=Space) for _, result in results]
        if len({space.name for space in spaces}) > 1:
            raise RehitError("The clients use different embedders, so their weights cannot be averaged")
        parameters, metrics = super().aggregate_fit(server_round, results, failures)
        if parameters is not None:
            self._fitted = spaces[0], parameters_to_ndarrays(parameters)[0]
        # A client that has left must not keep the next round waiting for a replacement.
        self.min_available_clients = self.min_fit_clients = self.min_evaluate_clients = 1
        return parameters, metrics

    def aggregate_evaluate(self, server_round: int, results: list[Any], failures: list[Any]) -> Any:
        if not results or self._fitted is None:
            return None, {}
        threshold = fmean(result.metrics["threshold"] for _, result in results)
        self.projection = Projection(*self._fitted, threshold)
        return fmean(result.loss for _, result in results), {"threshold": threshold}


def serve(
    address: str = "127.0.0.1:9092",
    *,
    clients: int = 3,
    rounds: int = 4,
    epochs: int = 1,
    certificates: tuple[bytes, bytes, bytes] | None = None,
) -> Projection:
    """Coordinate federated training. Call it from the main thread, since Flower handles signals."""
    for name, count in (("clients", clients), ("rounds", rounds), ("epochs", epochs)):
        if count < 1:
            raise ConfigError(f"{name} must be at least 1, not {count}")
    strategy = MeanCache(clients, epochs)
    config = ServerConfig(num_rounds=rounds, round_timeout=_ROUND_SECONDS)
    start_server(server_address=address, config=config, strategy=strategy, certificates=certificates)
    if strategy.projection is None:
        raise RehitError("No client finished a round")
    return strategy.projection
