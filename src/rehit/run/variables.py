"""The environment variables by which providers' SDKs find their servers."""

import re
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from rehit.upstreams.services import PROVIDERS

PLACEHOLDER_KEY = "rehit-offline-no-key"

VERTEX_URL = "https://{region}-aiplatform.googleapis.com"
UNUSED_URL = "https://offline.invalid"


class Provider(NamedTuple):
    name: str  # in the private gateway's paths and in cassettes' keys, so it never changes
    url_variables: tuple[str, ...]
    default_url: str = ""  # empty where each customer has a URL of their own
    key_variables: tuple[str, ...] = ()


KNOWN = (
    Provider("openai", ("OPENAI_BASE_URL",), PROVIDERS["openai"] + "/v1", ("OPENAI_API_KEY",)),
    Provider("openai", ("OPENAI_API_BASE",)),
    Provider("azure", ("AZURE_OPENAI_ENDPOINT",), "", ("AZURE_OPENAI_API_KEY", "AZURE_OPENAI_AD_TOKEN")),
    Provider("azure", ("AZURE_API_BASE",)),
    Provider(
        "anthropic",
        ("ANTHROPIC_BASE_URL",),
        PROVIDERS["anthropic"],
        ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
    ),
    Provider("anthropic", ("ANTHROPIC_API_URL",)),
    Provider("anthropic", ("ANTHROPIC_API_BASE",)),
    Provider(
        "gemini", ("GOOGLE_GEMINI_BASE_URL",), PROVIDERS["gemini"], ("GEMINI_API_KEY", "GOOGLE_API_KEY")
    ),
    Provider("vertex", ("GOOGLE_VERTEX_BASE_URL",), VERTEX_URL),
    Provider("vertex", ("ANTHROPIC_VERTEX_BASE_URL",), VERTEX_URL + "/v1"),
    Provider("bedrock", ("AWS_ENDPOINT_URL_BEDROCK_RUNTIME", "AWS_ENDPOINT_URL"), PROVIDERS["bedrock"]),
    Provider("bedrock", ("ANTHROPIC_BEDROCK_BASE_URL",), PROVIDERS["bedrock"]),
    Provider("ollama", ("OLLAMA_HOST",), PROVIDERS["ollama"]),
    Provider("ollama", ("OLLAMA_BASE_URL",)),
    Provider("ollama", ("OLLAMA_API_BASE",)),
    Provider("cohere", ("CO_API_URL",), PROVIDERS["cohere"], ("CO_API_KEY",)),
    Provider(
        "openrouter", ("OPENROUTER_BASE_URL",), PROVIDERS["openrouter"] + "/v1", ("OPENROUTER_API_KEY",)
    ),
    Provider("openrouter", ("OPENROUTER_API_BASE",), PROVIDERS["openrouter"] + "/v1"),
    Provider("groq", ("GROQ_BASE_URL",), "https://api.groq.com", ("GROQ_API_KEY",)),
    Provider("groq", ("GROQ_API_BASE",)),
    Provider("deepseek", ("DEEPSEEK_API_BASE",), "", ("DEEPSEEK_API_KEY",)),
)


class Target(NamedTuple):
    """Where one variable pointed before the gateway took its place."""

    provider: str
    url: str  # `{region}` in it comes from each request

    @property
    def ending(self) -> str:
        """What the gateway's own URL must end in too.

        An upstream's root leaves out /v1. Google's SDK drops the project from a URL that is not Google's.
        """
        return next((end for end in ("/v1", ".googleapis.com") if self.url.rstrip("/").endswith(end)), "")


def targets_in(environment: Mapping[str, str], is_offline: bool) -> dict[str, Target]:
    """By the variable to set. A variable with no usual URL is set only where the program had it."""
    targets = {}
    for provider in KNOWN:
        variable = provider.url_variables[0]
        url = next(filter(None, map(environment.get, provider.url_variables)), "").strip()
        if url and variable == "OLLAMA_HOST" and "://" not in url:
            url = f"http://{url}" if re.search(r":\d+(/|$)", url) else f"http://{url}:11434"
        url = url or provider.default_url or (UNUSED_URL if is_offline and provider.key_variables else "")
        if url and (is_offline or provider.name != "bedrock" or _can_reach_bedrock(environment, variable)):
            targets[variable] = Target(provider.name, url)
    return targets


def placeholder_keys(environment: Mapping[str, str]) -> dict[str, str]:
    """SDKs refuse to start without a key, although an offline run sends none anywhere."""
    keys = {
        provider.key_variables[0]: PLACEHOLDER_KEY
        for provider in KNOWN
        if provider.key_variables and not any(map(environment.get, provider.key_variables))
    }
    has_aws_account = any(
        map(environment.get, ("AWS_ACCESS_KEY_ID", "AWS_PROFILE", "AWS_BEARER_TOKEN_BEDROCK"))
    )
    if not (has_aws_account or Path("~/.aws").expanduser().is_dir()):
        keys |= dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), PLACEHOLDER_KEY)
    return keys


def bypassing_proxies(environment: Mapping[str, str]) -> dict[str, str]:
    """A program that uses a proxy must still reach the gateway on loopback directly."""
    if not any(name.lower() in ("http_proxy", "all_proxy") for name in environment):
        return {}
    given = environment.get("no_proxy") or environment.get("NO_PROXY")
    return (
        {}
        if given == "*" or "127.0.0.1" in str(given).split(",")
        else dict.fromkeys(("no_proxy", "NO_PROXY"), ",".join(filter(None, (given, "127.0.0.1"))))
    )


def _can_reach_bedrock(environment: Mapping[str, str], variable: str) -> bool:
    """A signed request must be signed again for its new host. boto3 sends a bearer key only over TLS."""
    if environment.get("AWS_BEARER_TOKEN_BEDROCK"):
        return variable.startswith("ANTHROPIC")
    return find_spec("botocore") is not None
