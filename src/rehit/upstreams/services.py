"""What keys call an upstream."""

import os
from urllib.parse import urlsplit

from rehit.core.errors import ConfigError

PROVIDERS = {
    "openai": "https://api.openai.com",
    "anthropic": "https://api.anthropic.com",
    "gemini": "https://generativelanguage.googleapis.com",
    "ollama": "http://127.0.0.1:11434",
    "cohere": "https://api.cohere.com",
    "bedrock": "https://bedrock-runtime.{region}.amazonaws.com",
    "openrouter": "https://openrouter.ai/api",
}
_DEFAULT_PORTS = {"http": 80, "https": 443}


def service_root(upstream: str) -> str:
    """The URL, normalised and less a trailing `/v1`. A client's path is appended to this."""
    text = upstream.strip()
    try:
        url = urlsplit(
            PROVIDERS[text.lower()].format(region=aws_region()) if text.lower() in PROVIDERS else text
        )
        host, port = url.hostname, url.port
    except ValueError as error:
        raise ConfigError(f"the upstream is not a valid URL: {error}") from None
    if "@" in text.split("//", 1)[-1].partition("/")[0] or url.query or url.fragment:
        raise ConfigError("an upstream URL takes no password, query or fragment; clients send their own")
    if url.scheme not in _DEFAULT_PORTS or not host:
        raise ConfigError(
            f"the upstream is an http:// or https:// URL, or one of {', '.join(PROVIDERS)}, not {text!r}"
        )
    authority = f"[{host}]" if ":" in host else host
    if port not in (None, _DEFAULT_PORTS[url.scheme]):
        authority += f":{port}"
    return f"{url.scheme}://{authority}{url.path.rstrip('/').removesuffix('/v1')}"


def aws_region() -> str:
    return os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION") or "us-east-1"
