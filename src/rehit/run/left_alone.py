"""Base-URL variables that `rehit run` must not set, since the program would fail or call another server."""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from rehit.run.variables import KNOWN

_JAVASCRIPT_COMMANDS = frozenset("node nodejs npm npx pnpm pnpx yarn bun bunx deno tsx ts-node".split())
_VERTEX_SWITCHES = ("GOOGLE_GENAI_USE_VERTEXAI", "GOOGLE_GENAI_USE_ENTERPRISE")
_DOTENV_LINE = re.compile(r"""(?m)^\s*(?:export\s+)?(\w+)[ \t]*=[ \t]*["']?([^\s"'#]+)""")


def left_alone(environment: Mapping[str, str], command: Sequence[str], is_offline: bool) -> dict[str, str]:
    """Each variable, with what to tell the user, if anything."""
    dotenv = dotenv_variables(Path())
    given = {**dotenv, **{name: value for name, value in environment.items() if value}}
    reasons = _breaking_javascript(given.keys(), is_offline) if _is_javascript(command) else {}
    if is_offline:
        return reasons
    if "GOOGLE_CLOUD_PROJECT" not in given:
        # With a base URL, Google's SDK no longer takes the project from the user's credentials.
        uses_vertex = any(given.get(name, "").lower() in ("1", "true") for name in _VERTEX_SWITCHES)
        names = ["GOOGLE_VERTEX_BASE_URL", *["GOOGLE_GEMINI_BASE_URL"] * uses_vertex]
        reasons |= {name: "" for name in names if name not in given}
    # A loader of .env keeps the gateway's value, so the file's key would go to the provider's usual server.
    for provider in KNOWN:
        if (dotenv.keys() - environment.keys()).intersection(provider.url_variables):
            name = provider.url_variables[0]
            reasons[name] = (
                f".env sets {name}, so those calls are not cached. To cache them, export it before rehit run."
            )
    return reasons


def dotenv_variables(folder: Path) -> dict[str, str]:
    """What the folder's .env file may give the program. A value ends at its first space."""
    try:
        return dict(_DOTENV_LINE.findall((folder / ".env").read_text("utf-8-sig", errors="replace")))
    except OSError:
        return {}


def _is_javascript(command: Sequence[str]) -> bool:
    program = Path(command[0]).stem
    is_python = program.startswith(("python", "pytest", "uv"))
    return program in _JAVASCRIPT_COMMANDS or (not is_python and Path("package.json").is_file())


def _breaking_javascript(given: Collection[str], is_offline: bool) -> dict[str, str]:
    reasons = {}
    if not is_offline:
        reasons["AWS_ENDPOINT_URL_BEDROCK_RUNTIME"] = ""  # this SDK calls Bedrock over HTTP/2 only
    # The Azure client takes OPENAI_BASE_URL for its own, or refuses to start beside it.
    if "OPENAI_BASE_URL" not in given and any(name.startswith("AZURE_OPENAI_") for name in given):
        if "OPENAI_API_KEY" not in given:
            reasons["OPENAI_BASE_URL"] = ""
        elif not is_offline:
            reasons["OPENAI_BASE_URL"] = (
                "calls to OpenAI are not cached, as OPENAI_BASE_URL would break JavaScript's Azure client. "
                "To cache them, export it before rehit run."
            )
    return reasons
