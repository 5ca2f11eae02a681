"""Holds an answer to a JSON schema or to valid tool calls, by masking tokens with llguidance."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, NamedTuple

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from rehit.core.errors import InputError
from rehit.engine.pages.layout import Array
from rehit.engine.text.calls import CallFormat
from rehit.engine.text.vocabulary import Vocabulary

# With free whitespace, a small model can write blank lines until it runs out of tokens.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LIMITS = LLParserLimits(verbose_errors=False)
_TAG = re.compile(r"<[^<>]+>|\[\w+\]")


class Schema(NamedTuple):
    value: dict[str, Any]
    is_strict: bool  # refuse the request if a keyword cannot be enforced
    place: str  # in the request, for errors


class Constraint(NamedTuple):
    """What a request allows its answer to be."""

    answer: Schema | None  # None is any text
    tools: dict[str, Schema]  # the parameters of each tool that may be called
    must_call: bool = False
    may_call_several: bool = True


@dataclass
class Grammar:
    """Follows one answer, token by token, and knows which tokens may come next."""

    # An answer in JSON and a call may begin alike, so each has its own matcher. One must accept each token.
    _matchers: list[LLMatcher]

    def copy(self) -> "Grammar":
        return Grammar([matcher.deep_copy() for matcher in self._matchers])

    @property
    def is_complete(self) -> bool:
        return all(matcher.is_stopped() for matcher in self._matchers)

    def mask(self, vocab_size: int) -> Array:
        """For each token, whether it may come next."""
        masks = [np.frombuffer(matcher.compute_bitmask(), np.uint8) for matcher in self._matchers]
        self._check()
        return np.unpackbits(reduce(np.bitwise_or, masks), count=vocab_size, bitorder="little").view(bool)

    def consume(self, token: int) -> None:
        accepting = [matcher for matcher in self._matchers if matcher.consume_token(token)]
        self._matchers = accepting or self._matchers
        self._check()

    def forced_tokens(self) -> list[int]:
        return self._matchers[0].compute_ff_tokens() if len(self._matchers) == 1 else []

    def count_allowed(self, token_ids: list[int]) -> int:
        return max(matcher.validate_tokens(token_ids) for matcher in self._matchers)

    def _check(self) -> None:
        for matcher in self._matchers:
            if matcher.is_error():
                raise InputError(f"the schema cannot be enforced: {matcher.get_error():.300}")


@dataclass
class GrammarCompiler:
    """Turns a request's constraint into a grammar over one model's tokens. Safe across threads."""

    _vocabulary: Vocabulary
    _vocab_size: int

    def compile(self, constraint: Constraint) -> Grammar:
        sources = []
        if constraint.answer and not constraint.must_call:
            sources.append(f"start: {self._json(constraint.answer)}")
        if constraint.tools:
            sources.append(self._calls(constraint, self._vocabulary.template.call_format))
        grammar = Grammar([LLMatcher(self._tokenizer, each, log_level=0, limits=_LIMITS) for each in sources])
        grammar.mask(self._vocab_size)  # any error shows now, before a stream has begun
        return grammar

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        tokenizer, ends = self._vocabulary.tokenizer, sorted(self._vocabulary.end_ids)
        if not ends:
            raise InputError("tools and JSON need a model with an end token, and this one names none")
        try:
            return LLTokenizer(tokenizer.to_str(), max(self._vocab_size, tokenizer.get_vocab_size()), ends)
        except ValueError as error:
            raise InputError(f"tools and JSON do not work with this model's tokenizer: {error}") from error

    @cached_property
    def _marks(self) -> dict[str, int]:
        """The added tokens that a grammar must name by id, because they match no text."""
        added = self._vocabulary.tokenizer.get_added_tokens_decoder()
        return {each.content: id_ for id_, each in added.items() if self._tokenizer.is_special_token(id_)}

    def _calls(self, constraint: Constraint, form: CallFormat) -> str:
        """A Lark grammar for calls, after any text if the model may answer in words."""
        literal, numbers = self._literal, range(len(constraint.tools))
        rules = {"call": " | ".join(f"name{number} arguments{number}" for number in numbers)}
        for number, (name, schema) in enumerate(constraint.tools.items()):
            rules[f"name{number}"] = literal(name + form.middle)
            rules[f"arguments{number}"] = self._json(schema)
        more = f"({literal(form.separator)} call)*" if form.separator and constraint.may_call_several else ""
        ending = f"{more} {literal(form.closing)}"
        if constraint.must_call or constraint.answer:
            rules["start"] = f"{literal(form.opening)} call {ending}"
        else:
            if tag := _TAG.match(form.opening):  # the tag commits the model to a call
                rules["tag[lazy]"] = f"TEXT {json.dumps(tag[0])}"
                as_token = f"| TEXT {literal(tag[0])}" if tag[0] in self._marks else ""
                first = f"(tag {as_token}) {literal(form.opening[tag.end() :])} call"
            else:  # other JSON may begin like a call, so only a tool's name commits it
                for number, name in enumerate(constraint.tools):
                    rules[f"header{number}[lazy]"] = f"TEXT {json.dumps(form.opening + name + form.middle)}"
                first = " | ".join(f"header{number} arguments{number}" for number in numbers)
            added = self._vocabulary.tokenizer.get_added_tokens_decoder()
            in_text = [  # such as <think>
                str(id_)
                for mark, id_ in self._marks.items()
                if not added[id_].special and mark not in form.opening + form.closing
            ]
            lead = f"(TEXT <[{','.join(in_text)}]>)*" if in_text else ""
            rules["start"] = f"{lead} (TEXT | ({first}) {ending})"
            rules["TEXT"] = r"/(.|\n)*/"
        return "\n".join(f"{name}: {rule}" for name, rule in rules.items())

    def _literal(self, text: str) -> str:
        marks = "|".join(re.escape(mark) for mark in self._marks if mark in text) or "(?!)"
        pieces: Sequence[str] = re.split(f"({marks})", text)
        return " ".join(
            f"<[{self._marks[piece]}]>" if piece in self._marks else json.dumps(piece, ensure_ascii=False)
            for piece in pieces
            if piece
        )

    def _json(self, schema: Schema) -> str:
        leniency = {"lenient": not schema.is_strict, "coerce_one_of": not schema.is_strict}
        for value in [schema.value] if schema.is_strict else [schema.value, _without_patterns(schema.value)]:
            rule = "%json " + json.dumps(value | {"x-guidance": _SPACING | leniency}, ensure_ascii=False)
            is_error, messages = LLMatcher.validate_grammar_with_warnings(f"start: {rule}", limits=_LIMITS)
            if not is_error:
                return rule
        reason = re.sub(r"^at \d+\(\d+\): ", "", messages[0].partition("\n")[0])
        raise InputError(f"the schema in {schema.place} cannot be enforced: {reason:.300}")


def _without_patterns(value: Any) -> Any:
    """llguidance refuses a pattern that looks ahead, as Zod's for an email address does."""
    if isinstance(value, dict):
        kept = (name for name, item in value.items() if not (name == "pattern" and isinstance(item, str)))
        return {name: _without_patterns(value[name]) for name in kept}
    return list(map(_without_patterns, value)) if isinstance(value, list) else value
