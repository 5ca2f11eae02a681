"""Replaces every server that an example names with one that the test starts."""

import re
from contextlib import ExitStack

from rehit.run.variables import KNOWN
from rehit.upstreams.services import PROVIDERS
from tests.stores.servers import Cluster, Server, free_port
from tests.support.provider import Provider

DEFAULT_PORT = "8484"

_NAMES = "|".join(PROVIDERS)
_LOOPBACK = r"(?:localhost|127\.0\.0\.1|0\.0\.0\.0)"
_UPSTREAM = re.compile(
    rf"""((?:--upstream[ =]+|\bupstream ?= ?|REHIT_UPSTREAM=)["']?)({_NAMES})\b(?![.:/-])"""
)
_ADDRESS = re.compile(
    rf"""(?P<redis>\bredis(?:s|\+cluster)?://[^\s"'/?)]+)"""
    rf"|(?P<origin>\bhttps?://[\w.-]+(?::(?P<origin_port>\d+))?)"
    rf"|{_LOOPBACK}:(?P<port>\d+)"
    r"|(?P<setting>--port[ =]|\bport ?= ?|REHIT_PORT=)(?P<setting_port>[1-9]\d*)"
)
_LEFT_OVER = re.compile(
    rf"""(?i:upstream)\b[^\n#]*?[\s"'=,](?i:{_NAMES})(?![\w.:/-])"""
    r"|\b(?:https?|wss?|rediss?|s3|gs)://(?!127\.0\.0\.1:)\S*"
    r"|\b(?:openai|anthropic|googleapis|amazonaws|cohere|openrouter|groq|azure)\.(?:com|ai)\b"
)


class StandIns(ExitStack):
    """Mock providers, Redis servers and free ports for one page's examples, each started on first use."""

    def __init__(self, folder):
        super().__init__()
        self._folder = folder
        self._ports = {DEFAULT_PORT: free_port()}
        self._urls = {}
        self.port = self._ports[DEFAULT_PORT]
        self.provider = self.enter_context(Provider())
        self.proxy = self.enter_context(Provider())  # gets whatever would have left this machine

    def variables(self):
        """Points every SDK at the mock, with dummy keys."""
        variables = {}
        for provider in KNOWN:
            has_version = provider.default_url.endswith("/v1") or provider.name == "openai"
            variables[provider.url_variables[0]] = self.provider.url + "/v1" * has_version
            variables |= dict.fromkeys(provider.key_variables[:1], f"dummy-{provider.name}-key")
        variables |= dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "dummy")
        variables |= dict.fromkeys(("AWS_REGION", "AWS_DEFAULT_REGION"), "us-east-1")
        variables |= dict.fromkeys(("AWS_EC2_METADATA_DISABLED", "NO_GCE_CHECK"), "true")
        variables |= dict.fromkeys(("http_proxy", "https_proxy"), self.proxy.url)
        return variables | {
            "no_proxy": "127.0.0.1,localhost,huggingface.co,.huggingface.co,.hf.co",
            "OTEL_EXPORTER_OTLP_ENDPOINT": self.provider.url,
            "REHIT_PORT": str(self.port),
        }

    def replaced_in(self, text):
        """Raises ValueError if the text still names a provider or a remote server afterwards."""
        text = _ADDRESS.sub(self._stand_in, text).replace("0.0.0.0", "127.0.0.1")
        text = _UPSTREAM.sub(lambda found: found[1] + self.provider.url, text)
        if left := _LEFT_OVER.search(re.sub(r"(?m)(^|\s)# .*", "", text.replace("\\\n", " "))):
            raise ValueError(f"the example could reach a real server through {left[0]!r}")
        return text

    def _stand_in(self, found):
        if found["setting"]:
            return f"{found['setting']}{self._port_for(found['setting_port'])}"
        if found["port"]:
            return f"127.0.0.1:{self._port_for(found['port'])}"
        if found["origin_port"] in self._ports:
            return f"http://127.0.0.1:{self._ports[found['origin_port']]}"
        if found[0] not in self._urls:
            self._urls[found[0]] = self._start(found[0]).url
        return self._urls[found[0]]

    def _port_for(self, port):
        return self._ports.setdefault(port, free_port())

    def _start(self, address):
        folder = self._folder / f"server-{len(self._urls)}"
        if address.startswith("http"):
            return self.enter_context(Provider())
        return self.enter_context(Cluster(folder) if "+cluster" in address else Server(folder))
