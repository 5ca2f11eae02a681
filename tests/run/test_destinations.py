"""Under `rehit run`, a call goes where it would have gone without it. Nothing here is sent anywhere."""

import json
import time
from base64 import urlsafe_b64encode

import pytest

from rehit.pipeline.exchange import Request
from rehit.protocols.base import BadRequest
from rehit.run.left_alone import left_alone
from rehit.run.upstreams import Upstreams
from rehit.run.variables import targets_in


async def located(variable, path, query="", token="sk-1"):
    request = Request("POST", path, query, [(b"authorization", f"Bearer {token}".encode())], b"")
    upstreams = Upstreams(1)
    try:
        service = upstreams.destination(targets_in({}, False)[variable], request).upstream.service
    finally:
        await upstreams.aclose()
    return service + request.path, request.token_owner


@pytest.mark.parametrize("path", ["/messages", "/v1/messages"])
async def test_anthropics_url_may_be_taken_with_or_without_its_version(path):
    assert (await located("ANTHROPIC_BASE_URL", path))[0] == "https://api.anthropic.com/v1/messages"


async def test_a_vertex_call_by_geminis_variable_goes_to_vertex():
    path = "/v1beta1/projects/p/locations/us-east5/publishers/google/models/m:generateContent"
    url, _ = await located("GOOGLE_GEMINI_BASE_URL", path)
    assert url == "https://us-east5-aiplatform.googleapis.com" + path


async def test_an_azure_key_is_never_sent_to_openai():
    with pytest.raises(BadRequest, match="for Azure"):
        await located("OPENAI_BASE_URL", "/v1/deployments/d/chat/completions", "api-version=1")


async def test_people_who_share_a_store_do_not_share_their_tokens_answers(monkeypatch):
    owners = []
    for home, token in (("/a", "ya29.one"), ("/a", "ya29.two"), ("/b", "ya29.three")):
        monkeypatch.setenv("HOME", home)
        owners.append((await located("GOOGLE_VERTEX_BASE_URL", "/", token=token))[1])
    assert owners[0] == owners[1] != owners[2]


async def test_an_entra_token_keeps_its_owner_when_it_rotates():
    async def owner(subject, serial):
        claims = {"iss": "https://sts.windows.net/t/", "oid": subject, "exp": time.time() + 60, "uti": serial}
        token = f"e30.{urlsafe_b64encode(json.dumps(claims).encode()).decode()}.x"
        return (await located("OPENAI_BASE_URL", "/", token=token))[1]

    assert await owner("a", 1) == await owner("a", 2) != await owner("b", 1)


@pytest.mark.parametrize(
    ("environment", "program", "variable", "is_left"),
    [
        ({"AZURE_OPENAI_ENDPOINT": "x"}, "node", "OPENAI_BASE_URL", True),
        ({"AZURE_OPENAI_ENDPOINT": "x"}, "python", "OPENAI_BASE_URL", False),
        ({}, "node", "OPENAI_BASE_URL", False),
        ({}, "npx", "AWS_ENDPOINT_URL_BEDROCK_RUNTIME", True),
        ({}, "python", "GOOGLE_VERTEX_BASE_URL", True),
        ({"GOOGLE_CLOUD_PROJECT": "p"}, "python", "GOOGLE_VERTEX_BASE_URL", False),
        ({"GOOGLE_GENAI_USE_VERTEXAI": "True"}, "python", "GOOGLE_GEMINI_BASE_URL", True),
        ({"GOOGLE_GENAI_USE_VERTEXAI": "0"}, "python", "GOOGLE_GEMINI_BASE_URL", False),
    ],
)
def test_a_variable_that_would_break_the_program_is_left_alone(
    environment, program, variable, is_left, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    assert (variable in left_alone(environment, [program], is_offline=False)) == is_left
