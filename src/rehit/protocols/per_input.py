"""What the APIs that are cached input by input have in common."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import msgspec

from rehit.core.prices import Usage
from rehit.protocols.base import JSON_TYPE, Answer, Api, ParsedRequest, Unstorable
from rehit.protocols.canonical import identity_of
from rehit.protocols.json_text import dumps


class Rows(msgspec.Struct):
    """A reply, split into one result for each input."""

    vectors: list[bytes]  # in the order asked for, in their stored format
    usage: Usage | None = None
    version: str = ""
    envelope: dict[str, Any] = {}  # the reply's other fields


class PerInputApi(Api):
    """An API whose request is a batch of independent inputs, such as embeddings.

    Each input has its own entry, so only the missing ones go upstream. `_parse` must put the list of inputs
    in `canonical[prompt_field]`.
    """

    def inputs(self, query: ParsedRequest) -> list[Any]:
        """Each is a text, a list of token ids, or an object."""
        inputs: list[Any] = query.canonical.get(self.prompt_field, [])
        return inputs

    def identities(self, query: ParsedRequest) -> list[bytes]:
        """For each input, what stands in its key in place of `query.identity`."""
        settings = identity_of(query.headers, query.canonical | {self.prompt_field: None})
        return [settings + dumps(item) for item in self.inputs(query)]

    def subset(self, query: ParsedRequest, positions: Sequence[int]) -> bytes:
        """The body of a request for only these inputs."""
        inputs = self.inputs(query)
        if list(positions) == list(range(len(inputs))):
            return dumps(query.body)
        return dumps(query.body | {self.prompt_field: [inputs[position] for position in positions]})

    def share_tokens(self, query: ParsedRequest, positions: Sequence[int], total: int) -> list[int]:
        """Divide a batch's token count among its inputs by their length. The shares add up to it."""
        inputs = self.inputs(query)
        items = (inputs[position] for position in positions)
        lengths = [len(dumps(item) if type(item) is dict else item) for item in items]
        whole, so_far, given, shares = sum(lengths) or 1, 0, 0, []
        for length in lengths:
            so_far += length
            shares.append(total * so_far // whole - given)
            given += shares[-1]
        return shares

    def is_usable(self, vector: bytes) -> bool:
        """False for a vector of zeros, which a failing server sends and no caller can use."""
        return _has_nonzero(self.numbers(vector))

    def inputs_body(self, model: str, texts: list[str]) -> dict[str, Any]:
        """The body of a new request for these texts."""
        return {"model": model, self.prompt_field: texts}

    def read(self, query: ParsedRequest, content_type: str, body: bytes) -> Answer | Unstorable:
        rows = self.read_rows(query, len(self.inputs(query)), body)
        if isinstance(rows, Unstorable):
            return rows
        return Answer(
            body=body, content_type=JSON_TYPE, form=query.form, usage=rows.usage, version=rows.version
        )

    def render(self, query: ParsedRequest, answer: Answer) -> tuple[str, bytes] | None:
        rows = self.read_rows(query, len(self.inputs(query)), answer.body)
        return None if isinstance(rows, Unstorable) else (JSON_TYPE, self.build(query, rows.vectors, rows))

    @abstractmethod
    def read_rows(self, query: ParsedRequest, count: int, body: bytes) -> Rows | Unstorable:
        """The vectors in a 200 reply to a request for `count` inputs. Never raises."""

    @abstractmethod
    def is_vector(self, value: bytes) -> bool:
        """Whether this release can read a stored value."""

    @abstractmethod
    def numbers(self, vector: bytes) -> Any:
        """A stored vector as a list of floats."""

    @abstractmethod
    def build(
        self,
        query: ParsedRequest,
        vectors: Sequence[bytes],
        fresh: Rows | None = None,
        version: str = "",
        tokens: int = 0,
    ) -> bytes:
        """A reply with one row for each vector. Its usage is that of `fresh`, plus `tokens`."""


def _has_nonzero(numbers: Any) -> bool:
    return any(map(_has_nonzero, numbers)) if isinstance(numbers, list) else bool(numbers)
