"""Decoding with and without drafts, on three tasks of ten prompts each."""

import inspect
import pkgutil
import time
from collections import defaultdict
from pydoc_data.topics import topics

from benchmarks.engine.common import MIDDLE_MODEL, THREADS
from benchmarks.engine.llama import gguf, llama_cpp
from rehit.engine import Engine
from rehit.engine.models.checkpoint import Checkpoint
from rehit.engine.text.template import Chat
from rehit.engine.text.vocabulary import Vocabulary

MAX_TOKENS = 96

_FUNCTIONS = """colorsys.rgb_to_hsv colorsys.hsv_to_rgb shlex.quote difflib.get_close_matches calendar.monthrange
fnmatch.filter shutil.copyfileobj string.capwords textwrap.indent statistics.median""".split()
_ABOUT_TOPICS = {
    "assert": "When does the compiler emit no code for an assert statement?",
    "break": "What happens to a finally clause when break leaves a try statement?",
    "continue": "Where may continue occur?",
    "del": "What happens when a name is deleted?",
    "global": "What does the global statement mean?",
    "lambda": "What can a lambda expression not contain?",
    "pass": "What is pass useful for?",
    "return": "What does return do in a generator function?",
    "truth": "Which built-in objects are considered false?",
    "while": "When is the else clause of a while loop run?",
}
_FRESH = (
    "Why is the sky blue?",
    "Write a short story about a lighthouse keeper.",
    "How do vaccines work?",
    "Suggest a weekend trip for a family with small children.",
    "What caused the fall of the Roman Empire?",
    "Explain inflation to a ten-year-old.",
    "How should I prepare for a job interview?",
    "Describe the life cycle of a star.",
    "What is the difference between a violin and a viola?",
    "Give me a recipe for a quick vegetarian dinner.",
)


def tasks() -> dict[str, list[str]]:
    """The code is from Python's standard library, and the documents from its language reference."""
    sources = (inspect.getsource(inspect.unwrap(pkgutil.resolve_name(name))) for name in _FUNCTIONS)
    return {
        "editing code": [
            f"Add type hints to this function, and return all of it.\n\n```python\n{source}```"
            for source in sources
        ],
        "answering from a document": [
            f"{' '.join(topics[name].split())[:2000]}\n\nAnswer from the text above. {question}"
            for name, question in _ABOUT_TOPICS.items()
        ],
        "fresh questions": list(_FRESH),
    }


def drafting() -> dict[str, dict[str, float]]:
    """Tokens a second after the prefill, for each task and contender."""
    vocabulary, found = Vocabulary(Checkpoint(MIDDLE_MODEL)), {}
    with (
        llama_cpp() as call,
        Engine(MIDDLE_MODEL, threads=THREADS, draft=False) as plain,
        Engine(MIDDLE_MODEL, threads=THREADS) as drafted,
    ):
        path = gguf(call, model=MIDDLE_MODEL)
        for task, questions in tasks().items():
            runs = defaultdict(list)
            for question in questions:
                prompt = vocabulary.encode_rendered(
                    vocabulary.render(Chat([{"role": "user", "content": question}]))
                )
                answers = []
                for name, engine in (("rehit", plain), ("rehit, drafting", drafted)):
                    engine.generate(prompt, 1, tenant=question)  # a tenant of its own has no earlier answers
                    started = time.perf_counter()
                    answers.append(engine.generate(prompt, MAX_TOKENS, tenant=question).token_ids)
                    runs[name].append((len(answers[-1]), time.perf_counter() - started))
                assert answers[0] == answers[1], "a draft changed the text"
                for name, looks_up in (("llama.cpp", False), ("llama.cpp, look-up", True)):
                    runs[name].append(
                        call("generate", path, prompt, MAX_TOKENS, list(vocabulary.end_ids), looks_up)
                    )
            found[task] = {
                name: sum(count for count, _ in each) / sum(seconds for _, seconds in each)
                for name, each in runs.items()
            }
    return found
