"""Tokenises prompts, and puts the operator's context documents before them."""

import operator
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import accumulate, chain

from rehit.core.errors import InputError, RehitError
from rehit.engine.documents import Documents
from rehit.engine.models.config import ModelConfig
from rehit.engine.pages.index import common_length
from rehit.engine.sampling import check_number
from rehit.engine.sequence import Prompt
from rehit.engine.text.template import Chat, Message
from rehit.engine.text.vocabulary import CUT, Vocabulary

RECOMPUTE = 0.16  # of blended tokens, by default

_INSTRUCTION = "Answer from these documents.\n\n"
_BREAK = "\n\n"
_SHORT_TEXT = 100_000  # characters; shorter texts are tokenised without a size check


class ContextError(RehitError):
    """The operator's documents cannot be used as they are now. No request is at fault."""


class Prompts:
    """Encodes and checks plain, chat and blended prompts. Safe across threads."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        config: ModelConfig,
        pool_tokens: int,
        documents: Documents,
        pin: Callable[[list[int]], None],
        cannot_blend: str,
    ) -> None:
        """`pin` is called when the documents change. `cannot_blend` says why blending is off, if it is."""
        self.max_tokens = min(config.max_tokens, pool_tokens)
        self._limit = (
            f"the model takes {config.max_tokens:,} with the answer"
            if self.max_tokens == config.max_tokens
            else f"the pool holds {pool_tokens:,} with the answer (see pool_size)"
        )
        self._vocabulary, self._vocab_size = vocabulary, config.vocab_size
        self._documents, self._pin = documents, pin
        self.needs_pin = False  # set it if a pin fails, and the next prompt tries again
        self._text = self._problem = ""
        self._token_ids: list[int] = []
        self._cannot_blend = cannot_blend
        self._lock = threading.Lock()

    def plain(self, prompt: str | Iterable[int]) -> Prompt:
        _, prefix = self.context()
        if not (token_ids := self._tokens(prompt, not prefix)):
            raise InputError("the prompt is empty")
        return Prompt(self._checked("the prompt", self._lead(prefix) + token_ids), len(prefix))

    def chat(self, chat: Chat) -> Prompt:
        text, prefix = self.context()
        token_ids = self._encode_chat(chat, text)[0]
        return Prompt(self._checked("the prompt", token_ids), common_length(prefix, token_ids), is_chat=True)

    def prediction(self, text: str) -> list[int]:
        self._check_size("the prediction", len(text))
        token_ids = self._vocabulary.encode(text, as_start=False)
        self.check_ids(token_ids)
        return token_ids

    def blended(self, pieces: Sequence[str | Iterable[int]], recompute: float) -> Prompt:
        """`pieces` holds a shared prefix, which may be empty, then the chunks, then the question."""
        _, prefix = self.context()
        encoded = [self._tokens(piece, not index and not prefix) for index, piece in enumerate(pieces)]
        return self._blend([self._lead(prefix) + encoded[0], *encoded[1:]], prefix, recompute)

    def blended_chat(self, chat: Chat, parts: list[str], recompute: float) -> Prompt:
        """`parts` are those of the last message: chunks, then a question."""
        text, prefix = self.context()
        last = chat.messages[-1] | {"content": CUT + f"\n{CUT}".join(parts)}
        pieces = self._encode_chat(chat._replace(messages=[*chat.messages[:-1], last]), text)
        return self._blend(pieces, prefix, recompute)._replace(is_chat=True)

    def _encode_chat(self, chat: Chat, documents: str) -> list[list[int]]:
        """The chat after the documents, split at each CUT."""
        self._check_size("the prompt", sum(1 + len(message["content"]) for message in chat.messages))
        text = self._vocabulary.render(chat._replace(messages=_after(documents, chat.messages)))
        self._check_size("the prompt", len(text))  # with its tools and calls
        return list(map(self._vocabulary.encode_rendered, text.split(CUT)))

    def _blend(self, pieces: list[list[int]], prefix: list[int], recompute: float) -> Prompt:
        if self._cannot_blend:
            raise InputError(f"blending does not work with {self._cannot_blend}")
        check_number("the share to recompute", recompute, False, 0, 1)
        cuts = tuple(dict.fromkeys(accumulate(map(len, pieces[:-1]))))  # drops empty chunks
        if len(cuts) < 2 or not pieces[-1]:
            raise InputError("blending needs at least one chunk, and a question after the last")
        token_ids = self._checked("the prompt", list(chain(*pieces)))
        return Prompt(token_ids, common_length(prefix, pieces[0]), cuts=cuts, recompute=recompute)

    def _tokens(self, prompt: str | Iterable[int], as_start: bool) -> list[int]:
        if not isinstance(prompt, str):
            return _whole_numbers(prompt)
        self._check_size("the prompt", len(prompt))
        return self._vocabulary.encode(prompt, as_start=as_start)

    def _lead(self, prefix: list[int]) -> list[int]:
        return prefix and prefix + self._vocabulary.encode(_BREAK, as_start=False)

    def context(self) -> tuple[str, list[int]]:
        """The documents as they are now, and the tokens that every prompt starts with."""
        with self._lock:
            text, problem, _ = self._documents.read()
            if not problem and text != self._text:
                self._text, self._token_ids, self._problem, self.needs_pin = text, [], "", True
                try:
                    self._token_ids = self._prefix(text) if text else []
                except InputError as error:
                    self._problem = str(error)
            if self.needs_pin:
                self.needs_pin = False
                self._pin(self._token_ids)
            if problem or self._problem:
                raise ContextError(problem or self._problem)
            return text, self._token_ids

    def _prefix(self, text: str) -> list[int]:
        self._check_size("the context", len(text))
        if not self._vocabulary.has_template:
            return self._checked("the context", self._vocabulary.encode(text))
        user = {"role": "user", "content": "a"}
        chats = ([user], [{"role": "system", "content": "b"}, user | {"content": "c"}])
        first, second = (self._encode_chat(Chat(chat), text)[0] for chat in chats)
        return self._checked("the context", first[: common_length(first, second)])

    def _check_size(self, what: str, num_characters: int) -> None:
        if num_characters > _SHORT_TEXT and num_characters > self.max_tokens * self._vocabulary.longest_token:
            raise InputError(
                f"{what} is too long: it has {num_characters:,} characters, and in tokens {self._limit}"
            )

    def _checked(self, what: str, token_ids: list[int]) -> list[int]:
        if len(token_ids) >= self.max_tokens:
            raise InputError(f"{what} is too long: it has {len(token_ids):,} tokens, and {self._limit}")
        self.check_ids(token_ids)
        return token_ids

    def check_ids(self, token_ids: list[int]) -> None:
        for token in (min(token_ids, default=0), max(token_ids, default=0)):
            if not 0 <= token < self._vocab_size:
                raise InputError(f"the token id {token} is outside the model's 0 to {self._vocab_size - 1}")


def _after(documents: str, messages: list[Message]) -> list[Message]:
    """The messages, with the documents at the start of the system message."""
    if not documents:
        return messages
    text, (first, *rest) = _INSTRUCTION + documents, messages
    if first["role"] == "system":
        return [first | {"content": text + _BREAK + first["content"]}, *rest]
    return [{"role": "system", "content": text}, *messages]


def _whole_numbers(prompt: Iterable[int]) -> list[int]:
    if not isinstance(prompt, bytes):
        with suppress(TypeError):
            return [operator.index(token) for token in prompt]
    raise InputError("a prompt must be a string or a list of token ids")
