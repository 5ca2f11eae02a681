import random

import pytest
import torch
from torch import nn

from rehit.core.errors import ConfigError, InputError
from rehit.training import grad_cache_backward
from tests.training.conftest import tiny_decoder


def contrastive(queries, passages, temperature=1.0):
    return nn.functional.cross_entropy(queries @ passages.T / temperature, torch.arange(len(queries)))


def taken_gradients(*modules):
    parameters = [each for module in modules for each in module.parameters() if each.grad is not None]
    gradients = [each.grad for each in parameters]
    for each in parameters:
        each.grad = None
    return gradients


class Dropout(nn.Module):
    """Draws element by element, so a batch gets the same mask whole or in chunks."""

    def forward(self, inputs):
        return inputs * (torch.rand(inputs.shape, dtype=inputs.dtype) < 0.5) * 2


def tower(*layers):
    return nn.Sequential(nn.Linear(6, 8), *layers, nn.Tanh(), nn.Linear(8, 4)).double()


@pytest.mark.parametrize("chunk_size", [1, 5, 100])
def test_the_gradient_is_that_of_one_full_batch_with_dropout_on(chunk_size):
    left, right = tower(Dropout()), tower(Dropout())
    queries, passages = torch.randn(12, 6).double(), torch.randn(24, 6).double()
    learned = nn.ParameterList([torch.tensor(0.5).double()])
    torch.manual_seed(1)
    truth = contrastive(left(queries), right(passages), learned[0])
    truth.backward()
    expected, next_number = taken_gradients(left, right, learned), torch.rand(1)
    torch.manual_seed(1)
    loss = grad_cache_backward(
        lambda a, b: contrastive(a, b, learned[0]), (left, queries), (right, passages), chunk_size=chunk_size
    )
    torch.testing.assert_close([loss, *taken_gradients(left, right, learned)], [truth, *expected])
    assert torch.rand(1) == next_number


@pytest.mark.parametrize("is_autocast", [False, True])
def test_a_shared_transformer_matches_one_backward_pass_over_the_whole_batch(is_autocast):
    model = tiny_decoder(kind="Bert", head="Model", hidden_dropout_prob=0.3).train()
    sides = [torch.randint(400, (8, 5)), torch.randint(400, (8, 7))]
    with torch.autocast("cpu", torch.bfloat16, is_autocast):
        torch.manual_seed(1)
        contrastive(*(torch.cat([model(ids)[0][:, 0] for ids in side.split(3)]) for side in sides)).backward()
    expected = taken_gradients(model)
    with torch.autocast("cpu", torch.bfloat16, is_autocast):
        torch.manual_seed(1)
        batches = [(model, {"input_ids": side, "return_dict": True}) for side in sides]
        grad_cache_backward(contrastive, *batches, chunk_size=3, pool=lambda output, _: output[0][:, 0])
    found, truth = (
        torch.cat([each.flatten() for each in group]) for group in (taken_gradients(model), expected)
    )
    assert (found - truth).norm() < (1e-2 if is_autocast else 1e-5) * truth.norm()


def test_a_frozen_side_needs_no_second_pass():
    left, right, inputs = tower(), tower().requires_grad_(False), torch.randn(6, 6).double()
    contrastive(left(inputs), right(inputs)).backward()
    expected = taken_gradients(left)
    grad_cache_backward(contrastive, (left, (inputs,)), (right, inputs), chunk_size=4)
    torch.testing.assert_close(taken_gradients(left), expected)


def test_what_would_give_a_wrong_gradient_is_refused():
    class OwnRandomness(nn.Module):
        chooser = random.Random(0)

        def forward(self, inputs):
            return inputs * self.chooser.random()

    inputs = torch.randn(6, 6).double()
    for layer, cause in [(nn.BatchNorm1d(8), "normalises over the batch"), (OwnRandomness(), "two results")]:
        with pytest.raises(ConfigError, match=cause):
            grad_cache_backward(torch.sum, (tower(layer), inputs), chunk_size=3)
    with pytest.raises(InputError, match=r"lengths \[2, 6\]"):
        grad_cache_backward(torch.sum, (tower(), (inputs, inputs[:2])), chunk_size=3)


def test_a_head_in_pool_learns_above_a_frozen_encoder():
    encoder, head = tower().requires_grad_(False), nn.Linear(4, 4).double()
    queries, passages = torch.randn(2, 7, 6).double()
    contrastive(head(encoder(queries)), head(encoder(passages))).backward()
    whole = taken_gradients(head)
    sides = (encoder, queries), (encoder, passages)
    grad_cache_backward(contrastive, *sides, chunk_size=3, pool=lambda output, _: head(output))
    torch.testing.assert_close(taken_gradients(head), whole)
