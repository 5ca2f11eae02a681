import sys

import pytest

from tests.support.gateway import rehit

NO_ACCOUNTS = {
    **dict.fromkeys(("OPENAI_API_KEY", "OPENAI_BASE_URL", "ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL")),
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",
    "LANGSMITH_TRACING": "false",
}


@pytest.fixture
def run(tmp_path, provider):
    """Runs a Python program under `rehit run`. Offline, it has neither a key nor the upstream's address."""

    def run(program, *flags, env=None):
        (tmp_path / "program.py").write_text(program)
        online = {"OPENAI_BASE_URL": f"{provider.url}/v1", "OPENAI_API_KEY": "sk-first-canary"}
        env = NO_ACCOUNTS | ({} if "--offline" in flags and "--cassette" in flags else online) | (env or {})
        return rehit(tmp_path, "run", *flags, "--", sys.executable, "program.py", env=env)

    return run
