"""Sampling, streamed text and the chat template."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rehit.engine.models.checkpoint import Checkpoint
from rehit.engine.sampling import Sampler, Sampling
from rehit.engine.text.detokenizer import Detokenizer
from rehit.engine.text.template import Chat
from rehit.engine.text.vocabulary import Vocabulary
from tests.engine.models import END

LOGITS = np.log(np.array([0.1, 0.5, 0.25, 0.15], np.float32))


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [0.1, 0.5, 0.25, 0.15]),
        ({"temperature": 0.5}, [0.01, 0.25, 0.0625, 0.0225]),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"top_p": 0.7}, [0, 0.5, 0.25, 0]),
        ({"top_p": 0}, [0, 1, 0, 0]),
        ({"top_k": 3}, [0, 0.5, 0.25, 0.15]),
        ({"min_p": 0.4}, [0, 0.5, 0.25, 0]),
        ({"logit_bias": {1: -100}}, [0.1, 0, 0.25, 0.15]),
    ],
)
def test_tokens_are_drawn_as_often_as_they_should_be(options, weights):
    sampler = Sampler(Sampling(seed=0, **options), 0)
    counts = np.bincount([sampler.pick(LOGITS) for _ in range(2000)], minlength=4)
    assert counts / 2000 == pytest.approx(np.array(weights) / sum(weights), abs=0.035)
    assert list(counts == 0) == [weight == 0 for weight in weights]


def test_penalties_count_what_was_generated():
    presence, frequency = (
        Sampler(Sampling(temperature=0, **{name: 1}), 0) for name in ("presence_penalty", "frequency_penalty")
    )
    assert [presence.pick(LOGITS) for _ in range(5)] == [1, 2, 1, 1, 1]
    assert [frequency.pick(LOGITS) for _ in range(5)] == [1, 2, 1, 3, 0]


def test_the_repetition_penalty_is_that_of_transformers():
    import torch
    from transformers import RepetitionPenaltyLogitsProcessor

    logits = np.random.default_rng(0).standard_normal(9, np.float32) - np.float32(0.5)
    sampler, seen = Sampler(Sampling(temperature=0, repetition_penalty=3), 0, [6, 2]), [6, 2]
    for _ in range(9):
        truth = RepetitionPenaltyLogitsProcessor(3.0)(torch.tensor([seen]), torch.tensor(logits[None]))[0]
        np.testing.assert_allclose(sampler._adjusted(logits), truth, rtol=1e-6)
        seen.append(sampler.pick(logits))


def decode(token_ids):
    return bytes(token_ids).decode(errors="replace")


@given(st.text("ab é😀", max_size=30), st.text("ab é😀", max_size=4))
def test_streamed_text_is_the_whole_text_up_to_the_stop(text, stop):
    stream, data, shown = Detokenizer(decode, [stop], list(b"lead")), text.encode(), ""
    for index, byte in enumerate(data):
        shown += stream.add([byte], is_last=index == len(data) - 1)
        if stream.has_stopped:
            break
    assert shown == (text.partition(stop)[0] if stop else text)
    assert stream.has_stopped == bool(stop and stop in text)


@given(st.lists(st.sampled_from(b"\xff\xf0\x9f\x98\x80a"), max_size=40))
def test_broken_bytes_stream_as_they_decode(data):
    stream = Detokenizer(decode, [], [])
    assert "".join(stream.add([byte], False) for byte in data) + stream.add([], True) == decode(data)


def test_a_special_token_in_a_message_stays_text(tiny):
    vocabulary = Vocabulary(Checkpoint(str(tiny)))
    token_ids = vocabulary.encode_rendered(
        vocabulary.render(Chat([{"role": "user", "content": "a<|end|>b"}]))
    )
    assert token_ids.count(END) == 1
    assert vocabulary.decode(token_ids) == "user\na<|end|>b\nassistant\n"
