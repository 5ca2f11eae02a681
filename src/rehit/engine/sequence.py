"""A request to the engine, and the sequences that answer it."""

from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from rehit.engine.drafting.drafter import Drafter
from rehit.engine.pages.layout import Array
from rehit.engine.pages.table import Origin, PageTable
from rehit.engine.sampling import Logprobs, Sampler, Sampling, logprobs_of
from rehit.engine.text.detokenizer import Detokenizer
from rehit.engine.text.grammar import Grammar
from rehit.engine.text.vocabulary import Vocabulary

_LEAD_IN = 4  # tokens of a plain prompt that its continuation is decoded after


class Prompt(NamedTuple):
    token_ids: list[int]
    num_public: int = 0  # leading tokens that are the operator's documents
    is_chat: bool = False
    cuts: tuple[int, ...] = ()  # for blending: where each chunk begins, and where the last ends
    recompute: float = 0.0  # the share of the chunks' tokens to compute again
    grammar: Grammar | None = None  # at the answer's start; each choice follows its own copy
    prediction: list[int] | None = None  # the caller's guess at the answer, to draft from
    salt: str = ""  # prompts with different salts share no pages and no drafts


class Delta(NamedTuple):
    """The output of one step for one choice."""

    choice: int
    token_ids: list[int]  # one token, or none if max_tokens is 0
    text: str
    logprobs: Logprobs | None
    finish_reason: str | None  # "stop" or "length" on the last


@dataclass(eq=False)
class Generation:
    """One prompt submitted to the engine, with its sampling parameters and its listener."""

    prompt: Prompt
    sampling: Sampling
    origin: Origin
    max_tokens: int
    listener: Callable[[Delta | Exception], None]  # called on the engine's thread, so it must be quick
    pins: bool = False  # pin the prompt's pages, and unpin the previous ones
    cached_tokens: int | None = None  # set before the first delta
    is_cancelled: bool = False  # any thread may set this


@dataclass(eq=False)
class Sequence:
    """One choice of a generation."""

    generation: Generation
    table: PageTable
    vocabulary: Vocabulary
    choice: int = 0
    queries: list[Array] = field(default_factory=list)  # of the prompt's last tokens, for pruning
    blending: Generator[bool, None, None] | None = None  # blending steps left before normal prefill

    def __post_init__(self) -> None:
        prompt, sampling = self.generation.prompt, self.generation.sampling
        self.token_ids = self.table.token_ids
        self.num_prompt = len(prompt.token_ids)
        self._sampler = Sampler(sampling, self.choice, prompt.token_ids)
        self.grammar = prompt.grammar and prompt.grammar.copy()
        self._drafter: Drafter | None = None
        lead_in = [] if prompt.is_chat else prompt.token_ids[-_LEAD_IN:]
        # The only special tokens that a grammar allows are those that mark tool calls.
        decode = partial(self.vocabulary.decode, skips_special=self.grammar is None)
        self._text = Detokenizer(decode, sampling.stop, lead_in)

    @property
    def num_generated(self) -> int:
        return len(self.token_ids) - self.num_prompt

    @property
    def num_pending(self) -> int:
        """Tokens that are known and not yet computed."""
        return len(self.token_ids) - self.table.position

    @property
    def is_decoding(self) -> bool:
        return self.num_generated > 0 and self.num_pending == 1

    def draft(self, history: str, limit: int, row_cost: float) -> list[int]:
        if self._drafter is None:
            self._drafter = Drafter(self.token_ids, self.num_prompt, self.generation.prompt.prediction)
        room = self.generation.max_tokens - self.num_generated - 1
        return self._drafter.draft(history, self.grammar, min(limit, room), row_cost)

    def extend(self, logits: Array) -> Delta:
        sampling = self.generation.sampling
        if not self.generation.max_tokens:
            return Delta(self.choice, [], "", None, "length")
        token = self._sampler.pick(logits, self.grammar.mask(len(logits)) if self.grammar else None)
        self.token_ids.append(token)
        has_ended = token in self.vocabulary.end_ids and (bool(self.grammar) or not sampling.ignore_eos)
        shown = [] if has_ended else [token]
        if self.grammar and not has_ended:
            self.grammar.consume(token)
            has_ended = self.grammar.is_complete
        is_full = self.num_generated >= self.generation.max_tokens
        text = self._text.add(shown, has_ended or is_full)
        reason = "stop" if has_ended or self._text.has_stopped else "length" if is_full else None
        logprobs = None if sampling.logprobs is None else logprobs_of(logits, token, sampling.logprobs)
        return Delta(self.choice, [token], text, logprobs, reason)
