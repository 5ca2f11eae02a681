"""Rules that keep sensitive requests and answers out of the store."""

import logging
import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

from rehit.core.errors import ConfigError
from rehit.core.loading import load_function
from rehit.core.patterns import Pattern
from rehit.pipeline.options import Exclusion, Screen
from rehit.protocols.screening import strings_in

log = logging.getLogger("rehit")


class Rules:
    """Applies the `[[exclude]]` rules to requests and answers."""

    def __init__(self, exclusions: Sequence[Exclusion | Screen]) -> None:
        self._rules = [_Rule(exclusion) for exclusion in exclusions]
        self.read_answers = any(rule.reads_answers for rule in self._rules)

    def __bool__(self) -> bool:
        return bool(self._rules)

    def exclude(
        self, body: Mapping[str, Any], model: str, path: str, namespace: str, answer: str | None = None
    ) -> bool:
        """Whether to keep out the request or, given its text, the answer."""
        subject = _Subject(body, answer)
        return any(rule.covers(model, path, namespace) and rule.matches(subject) for rule in self._rules)


class _Subject:
    def __init__(self, body: Mapping[str, Any], answer: str | None) -> None:
        self.body, self.answer = body, answer

    @cached_property
    def texts(self) -> list[str]:
        return list(strings_in(self.body)) if self.answer is None else [self.answer]


class _Rule:
    def __init__(self, exclusion: Exclusion | Screen) -> None:
        self._screen: Screen | None = None
        if not isinstance(exclusion, Exclusion):
            self._screen, exclusion = exclusion, Exclusion()
        elif exclusion.function:
            self._screen = load_function(exclusion.function, "exclude.function")
        elif exclusion == Exclusion(where=exclusion.where):
            raise ConfigError("an [[exclude]] rule needs a pattern, model, path, namespace or function")
        self._exclusion = exclusion
        try:
            self._pattern = None if exclusion.pattern is None else Pattern(exclusion.pattern)
        except re.error as error:
            raise ConfigError(f"exclude.pattern {exclusion.pattern!r} is not valid: {error}") from None
        self.reads_answers = exclusion.where == "answer" or (
            exclusion.where == "both" and bool(self._pattern or self._screen)
        )

    def covers(self, model: str, path: str, namespace: str) -> bool:
        wanted = (self._exclusion.model, self._exclusion.path, self._exclusion.namespace)
        pairs = zip((model, path, namespace), wanted, strict=True)
        return all(pattern is None or fnmatchcase(value, pattern) for value, pattern in pairs)

    def matches(self, subject: _Subject) -> bool:
        if self._exclusion.where not in ("both", "request" if subject.answer is None else "answer"):
            return False
        try:
            if self._pattern and not any(map(self._pattern.is_in, subject.texts)):
                return False
        except TimeoutError:
            log.warning("The pattern %r took too long; the request is not cached.", self._exclusion.pattern)
            return True
        try:
            return self._screen is None or bool(self._screen(subject.body, subject.answer))
        except Exception as error:
            # Its message may quote the very text that it guards.
            log.warning("An exclude function raised %s; the request is not cached.", type(error).__name__)
            return True
