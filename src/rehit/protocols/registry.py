"""Which API a request belongs to."""

import re
from urllib.parse import unquote

from rehit.protocols.anthropic.messages import MessagesApi
from rehit.protocols.base import Api
from rehit.protocols.kserve.infer import KServeApi
from rehit.protocols.openai.chat import ChatApi
from rehit.protocols.openai.completions import CompletionsApi
from rehit.protocols.openai.embeddings import EmbeddingsApi
from rehit.protocols.openai.responses import ResponsesApi
from rehit.protocols.openai.transcriptions import TranscriptionsApi

_BY_ENDING: dict[str, Api] = {
    "/chat/completions": ChatApi(),
    "/completions": CompletionsApi(),
    "/responses": ResponsesApi(),
    "/messages": MessagesApi(),
    "/embeddings": EmbeddingsApi(),
    "/audio/transcriptions": TranscriptionsApi(),
}
_KSERVE = KServeApi()
_KSERVE_PATH = re.compile(r"/v2/models/[^/]+(/versions/[^/]+)?/infer$")
_MODEL_IN_PATH = re.compile(r"/(?:v2/models|openai/deployments)/([^/]+)/")
_BY_NAME = {api.name: api for api in (*_BY_ENDING.values(), _KSERVE)}


def find_api(method: str, path: str) -> Api | None:
    """The API of a cached route, under any prefix. The body still has to have that API's shape."""
    if method != "POST":
        return None
    path = path.partition("?")[0].removesuffix("/")
    for ending, api in _BY_ENDING.items():
        if path.endswith(ending):
            return api
    return _KSERVE if _KSERVE_PATH.search(path) else None


def model_in(path: str) -> str:
    """The model that a KServe or Azure path names; empty for any other path."""
    match = _MODEL_IN_PATH.search(path)
    return unquote(match[1]) if match else ""


def api_named(name: str) -> Api | None:
    return _BY_NAME.get(name)
