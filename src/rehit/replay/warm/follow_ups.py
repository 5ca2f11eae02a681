"""Learns from a log what people ask next."""

from collections import Counter, defaultdict

from rehit.protocols.conversation import Conversation

_MIN_TIMES = 2  # a follow-up to one question must have followed it this often
_MIN_QUESTIONS = 3  # a general follow-up must have followed this many different questions
_MAX_CHARS = 2000
_MAX_PAIRS = 500_000


class FollowUps:
    def __init__(self) -> None:
        self._after: defaultdict[int, Counter[str]] = defaultdict(Counter)
        self._num_questions: Counter[str] = Counter()
        self._general: list[str] | None = None
        self._num_pairs = 0

    def learn(self, conversation: Conversation) -> None:
        follow_up = conversation.question
        asked = [turn.text for turn in conversation.turns if turn.role == "user"]
        if not asked or not 0 < len(follow_up) <= _MAX_CHARS or conversation.is_agent_turn:
            return
        name = _name(asked[-1])
        if follow_up not in self._after.get(name, ()):
            if self._num_pairs >= _MAX_PAIRS:
                return
            self._num_pairs += 1
            self._num_questions[follow_up] += 1
        self._after[name][follow_up] += 1
        self._general = None

    def likely(self, question: str, limit: int) -> list[str]:
        """Returns this question's usual follow-ups, and then general ones such as "Tell me more"."""
        if self._general is None:
            common = self._num_questions.most_common(100)
            self._general = [text for text, count in common if count >= _MIN_QUESTIONS]
        own = self._after.get(_name(question), Counter()).most_common(limit)
        ranked = [text for text, count in own if count >= _MIN_TIMES] + self._general
        return list(dict.fromkeys(ranked))[:limit]


def _name(question: str) -> int:
    return hash(" ".join(question.casefold().split()).rstrip("?.!"))
