"""An agent with two tools. Its model calls and its slow tool are cached, so a rerun costs nothing.

    python examples/agent.py "How long is README.md?" --model MODEL

It uses OPENAI_API_KEY and OPENAI_BASE_URL, and shows the model the files of the current folder.
"""

import argparse
import json
from dataclasses import asdict, dataclass
from pathlib import Path

import openai

import rehit

MAX_TURNS = 8

cache = rehit.Cache()


@dataclass
class Summary:
    lines: int
    words: int
    opening: str


@cache.memoize(ttl="1h", tags=["agent"])
def summarise(file: Path) -> Summary:
    """A Path counts by its content, so an edited file is read again."""
    print(f"reading {file.name}")
    text = file.read_text(errors="replace")
    return Summary(len(text.splitlines()), len(text.split()), text[:500])


def list_files():
    """Not cached: it is cheap, and it must be current."""
    return sorted(path.name for path in Path().iterdir() if path.is_file() and not path.name.startswith("."))


def describe_file(name):
    return asdict(summarise(Path(name))) if name in list_files() else {"error": f"there is no file {name}"}


def tool(function, description, *parameters):
    properties = {name: {"type": "string"} for name in parameters}
    schema = {"type": "object", "properties": properties, "required": list(parameters)}
    return {
        "type": "function",
        "function": {"name": function.__name__, "description": description, "parameters": schema},
    }


FUNCTIONS = {"list_files": list_files, "describe_file": describe_file}
TOOLS = [tool(list_files, "Name the files."), tool(describe_file, "A file's length and opening.", "name")]


def run_tool(call):
    try:
        return FUNCTIONS[call.name](**json.loads(call.arguments or "{}"))
    except (KeyError, TypeError, ValueError) as error:
        return {"error": repr(error)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("task")
    parser.add_argument("--model", required=True)
    args = parser.parse_args()

    client = cache.wrap(openai.OpenAI(), tags=["agent"])
    messages = [{"role": "user", "content": args.task}]
    for _ in range(MAX_TURNS):
        reply = (
            client.chat.completions.create(model=args.model, messages=messages, tools=TOOLS)
            .choices[0]
            .message
        )
        if not reply.tool_calls:
            print(reply.content)
            return
        messages.append(reply)
        for call in reply.tool_calls:
            messages.append(
                {"role": "tool", "tool_call_id": call.id, "content": json.dumps(run_tool(call.function))}
            )
    print(f"No answer after {MAX_TURNS} turns.")


if __name__ == "__main__":
    main()
