"""Each method's own rule, on made-up tensors."""

import pytest
import torch

from rehit.kv.compression.base import Layer, Prompt
from rehit.kv.compression.names import parse_names
from rehit.kv.methods.h2o import H2O
from rehit.kv.methods.integer import Integer, pack_bits, unpack_bits
from rehit.kv.methods.merge import Merge
from rehit.kv.methods.registry import make_selection
from rehit.kv.methods.squeeze import most_similar_group
from rehit.kv.methods.stopwords import find_stop_words

LENGTH = 300


def random_layer(index=0):
    torch.manual_seed(index)
    return Layer(
        index, torch.randn(4, LENGTH, 16), torch.randn(2, LENGTH, 16), torch.randn(2, LENGTH, 16), 0.25
    )


def prompt_of(pieces=("x",) * LENGTH):
    return Prompt(list(range(len(pieces))), lambda ids: [pieces[token] for token in ids])


def kept_by(method, keep, layers, prompt=None):
    selection, prompt = make_selection(parse_names(method), keep), prompt or prompt_of()
    return selection.choose(
        prompt, torch.stack([selection.scorer.score(prompt, each) for each in layers]), keep
    )


def test_h2o_scores_are_the_column_means_of_causal_attention():
    layer = random_layer()
    logits = layer.queries @ layer.keys.repeat_interleave(2, dim=0).mT * layer.scaling
    weights = logits.masked_fill(torch.ones(LENGTH, LENGTH).triu(1).bool(), -torch.inf).softmax(-1)
    expected = weights.view(2, -1, LENGTH).sum(1) / (weights[0] > 0).sum(0)
    torch.testing.assert_close(H2O().score(prompt_of(), layer), expected)


def test_a_token_that_later_queries_attend_to_overtakes_an_early_favourite():
    old, new = H2O().tally_weights(torch.tensor(400))
    scores = old * torch.tensor([0.5, 0.01]) + new * torch.tensor([0.0, 200.0])
    assert scores[0] < scores[1] < 0.5


def test_snapkv_keeps_what_the_question_looks_at_with_its_neighbours_head_by_head():
    layer = random_layer()
    layer.queries[:2, -5:] = 4 * layer.keys[0, 100]
    layer.queries[2:, -5:] = 4 * layer.keys[1, 200]
    kept = kept_by("snapkv", 0.17, [layer])[0]
    for head, place in enumerate((100, 200)):
        assert kept[head].nonzero()[:, 0].tolist() == [
            *range(4),
            *range(place - 7, place + 8),
            *range(268, 300),
        ]


def test_xkv_gives_slots_to_the_layer_whose_attention_is_spread():
    scores = torch.zeros(2, 1, LENGTH)
    scores[0, 0, 50:55], scores[1, 0, 50:200] = 1, 0.001
    kept = make_selection(parse_names("xkv"), 0.3).choose(prompt_of(), scores, 0.3)
    assert kept.sum((1, 2)).tolist() == [45, 135]
    assert kept[0, 0, 50:55].all()


def test_xkv_over_scores_that_tell_layers_apart_in_nothing_is_uniform():
    assert kept_by("streaming+xkv", 0.3, [random_layer(0), random_layer(1)]).sum(-1).unique().tolist() == [90]


def test_squeeze_starves_the_most_similar_layers_and_feeds_the_rest():
    prompt = prompt_of()
    prompt.attention_similarity = [0.2, 0.97, 0.7, 0.95, 0.72, 0.25]
    assert sorted(most_similar_group(prompt.attention_similarity)) == [1, 3]
    kept = kept_by("squeeze", 0.5, [random_layer(index) for index in range(6)], prompt)
    assert kept[:, 0].sum(-1).tolist() == [195, 60, 195, 60, 195, 195]


def test_outlying_layers_do_not_make_squeeze_starve_all_the_others():
    assert sorted(most_similar_group([0.1, 0.5, 0.96, 0.96, 0.98, 0.98, 0.995, 0.995])) == [6, 7]


def test_the_anchor_rule_keeps_line_ends_and_leaves_a_layer_whole():
    prompt = prompt_of(["\n   " if index % 20 == 9 else "x" for index in range(LENGTH)])
    kept = kept_by("anchor", 0.3, [random_layer(index) for index in range(8)], prompt)
    assert kept[..., 9::20].all()
    assert sorted(kept[:, 0].sum(-1).tolist()) == [60] * 7 + [LENGTH]


@pytest.mark.parametrize(
    ("text", "dropped"),
    [
        ("She| is| not| in| the| house|,| no|.", [" is", " in", " the"]),
        ("a| the|atre| it|'s| an|-|x| to|.|py| Plan| A", ["a"]),
        ("    for| a| in| b|:|\n|Go| to| it|\n|x| =| a| and| b", [" to", " it"]),
        ("```|\n|this| is| that|\n|```|\n|from| a| import| b|\n|if| a| in| b|:", []),
    ],
)
def test_only_whole_stop_words_in_prose_are_found(text, dropped):
    pieces = text.split("|")
    assert [
        piece for piece, is_stop in zip(pieces, find_stop_words(pieces), strict=True) if is_stop
    ] == dropped


def test_stop_word_pruning_stops_at_the_budget_or_when_they_run_out():
    prompt = prompt_of([" the" if index % 3 == 0 else " cat" for index in range(LENGTH)])

    def dropped(keep):
        return (~kept_by("stopwords", keep, [random_layer()], prompt)[0, 0]).nonzero()[:, 0].tolist()

    assert dropped(0.1) == list(range(6, 268, 3))
    assert dropped(0.9) == list(range(6, 96, 3))


def test_merging_moves_only_the_value_of_a_near_twin():
    layer, kept = random_layer(), torch.arange(LENGTH).expand(2, -1) < 10
    layer.keys[0, 50], layer.keys[0, 60] = layer.keys[0, 7], layer.keys[0, 0]
    layer.values[0, 50] = layer.values[0, 7].flip(0)
    expected = layer.values[:, :10].clone()
    expected[0, 7] = (layer.values[0, 7] + 0.5 * layer.values[0, 50]) / 1.5
    torch.testing.assert_close(Merge().merge(layer, kept)[:, :10], expected)


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_integers_are_packed_and_within_half_a_step_despite_an_outlier_channel(bits):
    torch.manual_seed(0)
    codes = torch.randint(2**bits, (3, 16))
    assert pack_bits(codes, bits).shape == (3, 2 * bits)
    assert torch.equal(unpack_bits(pack_bits(codes, bits), bits), codes)

    entries, valid = torch.rand(64, 1, 2, 32), torch.arange(64)[:, None, None].expand(-1, 1, 2) < 50
    entries[..., 0] += 8
    entries[..., 1] = 0.5
    entries[50:] = 1e4
    quantiser = Integer(bits)
    restored = quantiser.decode(0, quantiser.encode(0, entries, valid, None), None)
    assert (restored - entries)[:50].abs().max() <= 0.5 / (2**bits - 1) + 0.004
