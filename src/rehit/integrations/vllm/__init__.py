"""Keeps vLLM's KV pages in rehit's store. Name `RehitConnector` in vLLM's `--kv-transfer-config`."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rehit.integrations.vllm.connector import RehitConnector

__all__ = ["RehitConnector"]


def __getattr__(name: str) -> Any:
    if name != "RehitConnector":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from rehit.integrations.vllm.connector import RehitConnector  # only this module needs vLLM

    return RehitConnector
