import os

import openai
import pytest

from rehit.library.clients.httpx_adapter import library_of

# httpx or httpx2: scripts/check_installs.py runs these tests on SDKs that send with each.
http = library_of(openai.OpenAI(api_key="k")._client)


def asking(text="Hi"):
    return {"model": "m", "messages": [{"role": "user", "content": text}]}


@pytest.fixture(autouse=True)
def no_cloud_account(monkeypatch):
    """Keeps the cloud SDKs away from the developer's own credentials, and from metadata servers."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "GOOGLE_", "GEMINI_", "OLLAMA_", "LANGSMITH_", "LANGCHAIN_")):
            monkeypatch.delenv(name)
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
        monkeypatch.setenv(name, os.devnull)
    for name in ("AWS_EC2_METADATA_DISABLED", "NO_GCE_CHECK"):
        monkeypatch.setenv(name, "true")
