"""Imports Flower with its telemetry off, which it reads from the environment as it loads."""

import os

from rehit.core.extras import needs_extra

os.environ.setdefault("FLWR_TELEMETRY_ENABLED", "0")
os.environ.setdefault("FLWR_DISABLE_UPDATE_CHECK", "1")

with needs_extra("federated", "Federated training"):
    from flwr.client import NumPyClient, start_client
    from flwr.common import parameters_to_ndarrays
    from flwr.server import ServerConfig, start_server
    from flwr.server.strategy import FedAvg
    from grpc import RpcError

__all__ = [
    "FedAvg",
    "NumPyClient",
    "RpcError",
    "ServerConfig",
    "parameters_to_ndarrays",
    "start_client",
    "start_server",
]
