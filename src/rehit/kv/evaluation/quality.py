"""Quality after compression. Each passage is prefilled once, and every method compresses that prefill."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import cast

import torch

from rehit.kv.compression.compressor import Compressor, mean_kl
from rehit.kv.compression.history import History, SequenceState, held_bytes
from rehit.kv.compression.recording import Recording
from rehit.kv.evaluation.tasks import Fact, Passage
from rehit.kv.methods.anchorcoder import AnchoredCompressor


@dataclass
class PassageResult:
    """One method on one passage. `kl` and `loss` are means over the continuation, in nats."""

    bytes_per_token: float
    kl: float
    loss: float
    found_later: list[bool] = field(default_factory=list)  # the question came after compression
    found_seen: list[bool] = field(default_factory=list)  # the question was compressed with the context
    lines_right: list[bool] = field(default_factory=list)


@torch.no_grad()
def evaluate_passage(passage: Passage, compressors: Mapping[str, Compressor]) -> dict[str, PassageResult]:
    decoder = next(iter(compressors.values())).decoder
    recording, full = Recording.of(decoder, passage.context), Compressor(decoder)
    truth = full.predict(recording.compressed(full), passage.continuation)
    targets = torch.tensor(passage.continuation[1:], device=truth.device)
    outcomes = {}
    for name, compressor in compressors.items():
        history = _compress(compressor, recording)
        predicted = compressor.predict(history, passage.continuation)
        outcomes[name] = outcome = PassageResult(
            bytes_per_token=held_bytes([history]) / len(passage.context),
            kl=mean_kl(truth, predicted),
            loss=float(torch.nn.functional.nll_loss(predicted, targets)),
            found_later=[_recalls(compressor, history, fact, fact.question) for fact in passage.facts],
        )
        if not passage.facts:
            right = (predicted.argmax(-1) == targets).tolist()
            outcome.lines_right = _whole_lines(decoder.spell(passage.continuation[1:]), right)

    for number, fact in enumerate(passage.facts):
        asked = Recording.of(decoder, fact.question, after=recording)
        for name, compressor in compressors.items():
            # A method that runs the model again is slow, so it gets one question, at a depth that varies.
            rereads = compressor.selection is not None and compressor.selection.scorer.rereads
            is_slow = rereads or isinstance(compressor, AnchoredCompressor)
            if not is_slow or number == sum(passage.context) % len(passage.facts):
                outcomes[name].found_seen.append(_recalls(compressor, _compress(compressor, asked), fact, []))
    return outcomes


def _compress(compressor: Compressor, recording: Recording) -> History:
    if not isinstance(compressor, AnchoredCompressor):
        return cast(History, recording.compressed(compressor))
    history = History("", [SequenceState()])
    compressor.feed(history, recording.prompt.token_ids)  # An adapter changes the prefill itself.
    return history


def _recalls(compressor: Compressor, history: History, fact: Fact, question: list[int]) -> bool:
    """Whether greedy decoding would give the whole answer."""
    predicted = compressor.predict(history, question + fact.lead + fact.answer, last=len(fact.answer))
    return bool(predicted.argmax(-1).tolist() == fact.answer)


def _whole_lines(pieces: list[str], right: list[bool]) -> list[bool]:
    """For each complete line of two or more tokens, whether all of it follows from its first token."""
    ends = [index for index, text in enumerate(pieces) if "\n" in text]
    lines = (right[start + 2 : stop] for start, stop in pairwise(ends))
    return [all(line) for line in lines if line]
