"""An upstream that gives recorded answers, and plays a judge that follows their labels."""

import html
import random
import re
from collections import Counter, defaultdict
from typing import NamedTuple

_TAGGED = re.compile(r"<question>([^<>]*)</question>\s*<answer>([^<>]*)</answer>")


class Asked(NamedTuple):
    question: str
    label: str  # questions with one label have one right answer
    answer: str
    entity: str = ""  # an order number, a name or the like, which makes the answer wrong for another


def judged_pair(prompt):
    """The question and the answer in a judge's prompt, or None for any other text."""
    found = _TAGGED.search(prompt)
    return found and tuple(map(html.unescape, found.groups()))


class Simulation:
    """The judge minds labels and not entities. It errs in a share of cases, the same way when asked again."""

    def __init__(self, stream, error=0.05, can_judge=True, seed=0):
        self.judge_calls, self.details = 0, Counter()
        self._error, self._can_judge, self._seed = error, can_judge, seed
        self._asked = {asked.question: asked for asked in stream}
        self._answered = defaultdict(list)
        for asked in stream:
            self._answered[asked.answer].append(asked)

    def reply(self, prompt):
        if not (pair := judged_pair(prompt)):
            return self._asked[prompt].answer
        self.judge_calls += 1
        if not self._can_judge:
            return "Sorry, no page covers that."
        question, answer = pair
        is_right = any(other.label == self._asked[question].label for other in self._answered[answer])
        errs = random.Random(f"{self._seed} {question} {answer}").random() < self._error
        return "yes" if is_right != errs else "no"

    def usage(self, prompt, reply):
        return 7 + len(prompt) // 4, 1 + len(reply) // 4

    def outcome(self, asked, cache_status, answer):
        """None for a miss, and else whether the hit was right."""
        detail = re.search(r"detail=([\w-]+)", cache_status)[1]
        self.details[detail] += 1
        if detail != "semantic":
            return None
        return any(
            other.label == asked.label
            and (other.entity.lower() == asked.entity.lower() or not _names(answer, other.entity))
            for other in self._answered[answer]
        )


def _names(answer, entity):
    return bool(entity) and entity.lower() in answer.lower()
