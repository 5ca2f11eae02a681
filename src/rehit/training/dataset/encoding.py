"""Turns a batch of documents into tokens. This is the part that runs on threads or on Ray."""

from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from rehit.training.dataset.shards import Tokenised
from rehit.training.dataset.tokenizer import TokenizerSpec

Spans = list[tuple[int, int]]


class Document(NamedTuple):
    text: str
    answers: Spans | None = None  # of a rendered conversation: the characters that count in the loss


class DocumentEncoder:
    def __init__(self, spec: TokenizerSpec, adds_eos: bool) -> None:
        self._tokenizer = Tokenizer.from_str(spec.pipeline)
        self._tokenizer.encode_special_tokens = spec.splits_special_tokens
        self._eos_id = spec.eos_id if adds_eos else None

    def encode(self, documents: Sequence[Document]) -> Tokenised:
        texts = [document.text for document in documents if document.answers is None]
        chats = [document.text for document in documents if document.answers is not None]
        # Only masks need offsets. A chat template writes its own special tokens.
        plain = iter(self._tokenizer.encode_batch_fast(texts))
        rendered = iter(self._tokenizer.encode_batch(chats, add_special_tokens=False))
        rows, masks = [], []
        for _, answers in documents:
            encoding = next(plain if answers is None else rendered)
            ids = encoding.ids
            if answers is None and ids and self._eos_id not in (None, ids[-1]):
                ids.append(self._eos_id)
            rows.append(ids)
            if chats:
                masks.append(np.ones(len(ids), bool) if answers is None else _within(encoding, answers))
        lengths = np.fromiter(map(len, rows), np.uint32, len(rows))
        flat = np.fromiter(chain.from_iterable(rows), np.uint32, int(lengths.sum()))
        return Tokenised(flat, lengths, np.concatenate(masks) if chats else None)


def _within(encoding: Any, spans: Spans) -> NDArray[np.bool_]:
    starts, ends = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
    ends = np.maximum(ends, starts + 1)  # some tokenizers trim a token of spaces to no width
    mask = np.zeros(len(starts), bool)
    for start, end in spans:
        mask |= (ends > start) & (starts < end)
    return mask
