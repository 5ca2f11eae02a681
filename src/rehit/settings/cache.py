"""The settings that the gateway, the commands and the library share, and the parts built from them."""

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec

from rehit.core.errors import ConfigError
from rehit.core.prices import Price
from rehit.core.units import format_size, parse_size, parse_ttl
from rehit.pipeline.options import Exclusion, Group, PipelineOptions, RefreshOptions, Samples
from rehit.pipeline.request.credentials import credential_tag
from rehit.protocols.ignore import IgnoreRule
from rehit.semantic.options import SemanticOptions
from rehit.settings.sources import Duration, Flag, Size, build
from rehit.stores.factory import default_folder, open_store
from rehit.stores.options import DEFAULT_MAX_BYTES, StoreOptions
from rehit.stores.tiered.store import TieredStore

MAX_FILE_BYTES = 1_000_000

# Keys of rehit.toml that only `rehit serve` reads. The library ignores them.
GATEWAY_KEYS = frozenset(
    (
        "upstream service services upstream_key upstream_key_header upstream_timeout client_keys "
        "allowed_hosts recheck_credentials host port workers max_body verbose tracing routing "
        "prompt_caching prompt_cache health_check shadow record model kv weights context backend device "
        "threads pool_size draft max_batch max_queue prune keep "
        "prefill_chunk tensor_parallel pipeline_parallel offload offline cassette log_format"
    ).split()
)


class CacheSettings(msgspec.Struct, frozen=True, kw_only=True):
    """Configures the store, the pipeline and semantic matching, for the gateway and the library alike."""

    store: Annotated[str, Flag("WHERE", "a folder, `memory` or a Redis URL (the user's cache folder)")] = ""
    ttl: Annotated[float, parse_ttl, Flag("TIME", "how long an entry is fresh, or never (7d)")] = 7 * 86_400
    keep_stale: Annotated[Duration, Flag("TIME", "how long an expired entry is kept (1h)")] = 3600
    max_size: Annotated[
        int | None, parse_size, Flag("SIZE", "the store's limit, which it remembers (1GB)")
    ] = None
    memory_size: Annotated[Size, Flag("SIZE", "each worker's memory tier; 0 is off (64MB)")] = 64 * 10**6
    eviction: Annotated[str, Flag("POLICY", "auto, lru, lfu, s3fifo, gdsf or learned (auto)")] = "auto"
    compress: Annotated[bool, Flag("", "compress entries in the store")] = False
    store_requests: Annotated[bool, Flag("", "keep each request beside its answer (on)")] = True
    retire_versions: Annotated[
        bool, Flag("", "hide a model's entries once it answers as a new version (on)")
    ] = True
    samples: Annotated[
        Samples | None,
        Flag(
            "MODE",
            "which requests ask for a new sample: explicit, all or shared "
            "(explicit; all in `rehit run`; shared with --semantic)",
        ),
    ] = None
    share_users: Annotated[bool, Flag("", "leave the end user out of the key")] = False

    semantic: Annotated[bool, Flag("", "also answer paraphrases")] = False
    max_error: Annotated[float, Flag("SHARE", "the share of semantic hits that may be wrong (0.02)")] = 0.02
    similarity: Annotated[float | None, Flag("COSINE", "a fixed threshold in place of --max-error")] = None
    embedder: Annotated[str, Flag("NAME", "a Hugging Face name, a folder or upstream:MODEL (MiniLM)")] = ""
    judge: Annotated[str, Flag("NAME", "auto, local, upstream:MODEL or module:function (auto)")] = "auto"
    judge_false_yes: Annotated[float, Flag("SHARE", "how often the judge passes a wrong answer (0.05)")] = (
        0.05
    )
    audit_rate: Annotated[float, Flag("SHARE", "the share of semantic hits audited (0.05)")] = 0.05
    projection: Annotated[str, Flag("FILE", "a fitted matcher, from calibration or federated training")] = ""
    faq_similarity: float = 0.8  # the threshold for FAQ rows, unless `similarity` is set
    seed: int | None = None  # seeds the random choice of hits to audit
    tenant_max_error: dict[str, float] = {}  # `max_error` by tenant or group

    prices: dict[str, Price] = {}
    exclude: tuple[Exclusion, ...] = ()
    ignore: tuple[IgnoreRule, ...] = ()
    groups: tuple[Group, ...] = ()
    credential_headers: tuple[str, ...] = ()  # more headers or query fields that identify a tenant
    vary_headers: tuple[str, ...] = ()  # normally ignored headers to add to the key
    refresh: RefreshOptions = RefreshOptions()
    quotas: dict[str, str | int] = {}  # size limits by tenant; `"*"` covers every other tenant
    shares: dict[str, float] = {}  # each layer's weight in a full store

    def open_store(self) -> TieredStore:
        store = open_store(self.store or None, self.store_options())
        store.history.prices = self.prices
        store.history.credential_names = {
            credential_tag(store.secret, os.environ[caller[4:]]): caller[4:]
            for caller in self.named_callers()
            if caller.startswith("env:") and caller[4:] in os.environ
        }
        return store

    def named_callers(self) -> list[str]:
        """A key that is given as `env:NAME` is shown in the history under that name."""
        return [
            *(member for group in self.groups for member in group.members),
            *getattr(self, "client_keys", ()),
        ]

    def store_options(self) -> StoreOptions:
        quotas = {tenant: parse_size(size, f"quotas.{tenant}") for tenant, size in self.quotas.items()}
        return StoreOptions(
            max_bytes=DEFAULT_MAX_BYTES if self.max_size is None else self.max_size,
            uses_stored_limit=self.max_size is None,
            memory_bytes=self.memory_size,
            eviction=self.eviction,
            compress=self.compress,
            layer_shares=self.shares,
            tenant_max_bytes=quotas.pop("*", None),
            tenant_quotas=quotas,
        )

    def pipeline_options(self) -> PipelineOptions:
        samples = self.samples or ("shared" if self.semantic else "explicit")
        return PipelineOptions(**{**self._shared_with(PipelineOptions), "samples": samples})

    def semantic_options(self) -> SemanticOptions:
        if self.similarity is not None and not self.semantic:
            raise ConfigError("--similarity goes with --semantic")
        return SemanticOptions(enabled=self.semantic, **self._shared_with(SemanticOptions))

    def _shared_with(self, kind: type[msgspec.Struct]) -> dict[str, Any]:
        return {
            name: getattr(self, name) for name in kind.__struct_fields__ if name in self.__struct_fields__
        }


def folder_of(store: str) -> Path | None:
    """None for a store that is not a folder."""
    if store == "memory" or "://" in store:
        return None
    return Path(store).expanduser() if store else default_folder()


def read_config(path: str | Path) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise ConfigError(f"{path} is larger than the limit of {format_size(MAX_FILE_BYTES)}")
        return tomllib.loads(data.decode("utf-8-sig"))
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text, which TOML requires. Save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{path} is not valid TOML: {error}") from None
    except RecursionError:
        raise ConfigError(f"{path} is nested too deeply") from None


def cache_settings(config: str | Path | None = None, overrides: Mapping[str, Any] = {}) -> CacheSettings:
    """For the library: arguments, then variables, then the file."""
    table = {} if config is None else read_config(config)
    return build(CacheSettings, overrides, os.environ, table, str(config), others=GATEWAY_KEYS)
