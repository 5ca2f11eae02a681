"""The list of APIs, and which of them a request belongs to."""

import re
from functools import lru_cache
from typing import Any

from rehit.protocols.anthropic.count_tokens import CountTokensApi
from rehit.protocols.anthropic.messages import MessagesApi
from rehit.protocols.base import PATH_NAME, PATH_PREFIX, Api
from rehit.protocols.bedrock.converse import ConverseApi
from rehit.protocols.bedrock.count_tokens import BedrockCountApi
from rehit.protocols.bedrock.invoke import InvokeApi, InvokeEmbeddingsApi
from rehit.protocols.bedrock.invoke_chat import BedrockClaudeApi, NovaApi
from rehit.protocols.cohere.chat import CohereChatApi
from rehit.protocols.cohere.embed import CohereEmbedApi, CohereMediaEmbedApi
from rehit.protocols.gemini.embeddings import BatchEmbedApi, EmbedApi, PredictEmbeddingsApi
from rehit.protocols.gemini.generate import GeminiApi
from rehit.protocols.gemini.others import (
    GeminiCountApi,
    ImagenApi,
    VertexClaudeApi,
    VertexClaudeCountApi,
    VertexMistralApi,
)
from rehit.protocols.generic.rerank import RerankApi
from rehit.protocols.kserve.infer import KServeApi
from rehit.protocols.ollama.embeddings import OllamaEmbedApi, OllamaEmbeddingApi
from rehit.protocols.ollama.text import OllamaChatApi, OllamaGenerateApi
from rehit.protocols.openai.chat import ChatApi
from rehit.protocols.openai.completions import CompletionsApi
from rehit.protocols.openai.embeddings import EmbeddingsApi
from rehit.protocols.openai.media import ImagesApi, SpeechApi
from rehit.protocols.openai.prompt_calls import CompactApi, InputTokensApi, ModerationsApi
from rehit.protocols.openai.responses import ResponsesApi
from rehit.protocols.openai.transcriptions import TranscriptionsApi
from rehit.protocols.per_input import PerInputApi
from rehit.protocols.text import TextApi

# A new protocol is one more line here. Where two APIs fit a path or a body, the earlier one wins.
APIS: list[Api] = [
    ChatApi(),
    CompletionsApi(),
    ResponsesApi(),
    ConverseApi(),
    MessagesApi(),
    OllamaEmbeddingApi(),
    EmbeddingsApi(),
    TranscriptionsApi(),
    KServeApi(),
    GeminiApi(),
    BatchEmbedApi(),
    EmbedApi(),
    GeminiCountApi(),
    PredictEmbeddingsApi(),
    ImagenApi(),
    VertexClaudeCountApi(),
    VertexClaudeApi(),
    VertexMistralApi(),
    BedrockClaudeApi(),
    NovaApi(),
    InvokeEmbeddingsApi(),
    InvokeApi(),
    BedrockCountApi(),
    OllamaChatApi(),
    OllamaGenerateApi(),
    OllamaEmbedApi(),
    CohereChatApi(),
    CohereMediaEmbedApi(),
    CohereEmbedApi(),
    RerankApi(),
    ModerationsApi(),
    InputTokensApi(),
    CompactApi(),
    CountTokensApi(),
    SpeechApi(),
    ImagesApi(),
]

MODEL_LIST_PATH = "/v1/models"

_MODEL_LIST = re.compile(rf"({PATH_PREFIX}|/v1beta)/models(/{PATH_NAME}){{0,2}}|/api/(tags|version)")
_MAX_REMEMBERED_PATH = 512
_UNCACHED_ROUTES = ("/models", "/audio")


def find_api(method: str, path: str, body: bytes = b"") -> Api | None:
    """The API of a cached route, under any prefix. The body still has to have that API's shape.

    A few routes carry several formats, such as Bedrock's /invoke. With no body, the general one wins.
    """
    if method == "POST":
        for api in _remembered_apis_at(path) if len(path) < _MAX_REMEMBERED_PATH else _apis_at(path):
            if api.fits(body):
                return api
    return None


def _apis_at(path: str) -> list[Api]:
    path = path.partition("?")[0].removesuffix("/")
    return [api for api in APIS if api.serves(path)]


_remembered_apis_at = lru_cache(maxsize=1024)(_apis_at)


def api_named(name: str) -> Api | None:
    return next((api for api in APIS if api.name == name), None)


def guess_api(body: dict[str, Any]) -> Api:
    """The API that a logged body most likely went to, when the log does not give its path."""
    return max(APIS, key=lambda api: api.recognises(body))


def batch_api(row: dict[str, Any]) -> Api | None:
    """The API whose batch files have rows like this one, if the row's shape alone says so."""
    return next((api for api in APIS if api.batch_fields and api.batch_fields <= row.keys()), None)


def is_provider_route(path: str) -> bool:
    """Whether the whole path is a cached route as providers spell it, with no unknown prefix."""
    return any(api.is_provider_route(path) for api in APIS)


def is_model_list(path: str) -> bool:
    return _MODEL_LIST.fullmatch(path) is not None


@lru_cache(maxsize=64)
def lacks_version(path: str) -> bool:
    """Whether the path is a known route that should have /v1 in front of it."""
    routes = (api.route for api in APIS if api.version_prefix == "/v1")
    return f"{path}/".startswith(tuple(f"{route}/" for route in (*routes, *_UNCACHED_ROUTES)))


def stored_reply_in(path: str) -> str:
    """The id of a reply that the server keeps, if the path names one."""
    return next(filter(None, (api.stored_reply_in(path) for api in APIS)), "")


def embeddings_beside(api: TextApi, path: str, model: str) -> tuple[PerInputApi, str]:
    """The embeddings API of the server that answers `api` at `path`, and its path there."""
    embeddings = api_named(api.embeddings_api)
    assert isinstance(embeddings, PerInputApi)
    path = api.plain_target(path.rstrip("/"), "")[0].removesuffix(api.route) + embeddings.route
    return embeddings, embeddings.with_model(path, model)
