import torch
from hypothesis import given
from hypothesis import strategies as st

from rehit.kv.compression.attention import attend, attend_and_tally, visibility
from rehit.kv.compression.layer import LayerCache
from rehit.kv.methods.integer import Integer

BATCH, HEADS, SIZE = 2, 2, 4


def numbered(first, count):
    """Keys or values that all say which token they belong to."""
    return torch.arange(first, first + count).float()[:, None].expand(BATCH, HEADS, count, SIZE)


@given(st.lists(st.sampled_from(["append", "evict", "quantise", "swap"]), max_size=10), st.integers(0, 999))
def test_each_head_holds_just_its_own_tokens_in_order_whatever_is_done(steps, seed):
    torch.manual_seed(seed)
    quantiser, held = Integer(8), torch.rand(BATCH, HEADS, 30) < 0.8
    cache = LayerCache.of(0, numbered(0, 30), -numbered(0, 30), held)
    cache.notes = held.nonzero()[:, 2]
    for step in steps:
        if step == "append":
            real, first = torch.rand(BATCH, 12) < 0.9, held.shape[2]
            cache.append(numbered(first, 12), -numbered(first, 12), real)
            cache.append_notes(torch.arange(first, first + 12).expand(BATCH, -1))
            held = torch.cat([held, real[:, None].expand(-1, HEADS, -1)], dim=2)
        elif step == "evict":
            valid = cache.mask()
            kept = torch.rand(valid.shape) < 0.7
            held[held.clone()] = kept[valid]
            cache.evict(kept)
        elif step == "quantise":
            cache.quantise(quantiser)
        else:
            cache.select_sequences(torch.tensor([1, 0]))
            held = held.flip(0)
        keys, values, _ = cache.read(quantiser)
        valid, expected = cache.mask(), held.nonzero()[:, 2].tolist()
        assert torch.equal(valid.sum(2), held.sum(2))
        assert keys[valid][:, 0].round().tolist() == (-values[valid][:, 0]).round().tolist() == expected
        assert cache.notes.tolist() == expected
        assert keys.isfinite().all()


def test_attention_over_ragged_heads_equals_attention_head_by_head():
    torch.manual_seed(0)
    queries, (keys, values) = torch.randn(1, 6, 3, 8), torch.randn(2, 1, 2, 20, 8)
    valid = torch.rand(1, 2, 20) < 0.5
    valid[..., -3:] = True
    output = attend(queries, keys, values, visibility(queries, keys, valid), 0.5)
    same, received = attend_and_tally(queries, keys, values, visibility(queries, keys, valid), None, 0.5)
    torch.testing.assert_close(same, output)
    torch.testing.assert_close((received * valid).sum(-1), torch.full((1, 2), 9.0))
    for head in range(6):
        for query in range(3):
            own = valid[0, head // 3] & (torch.arange(20) <= 17 + query)
            weights = (keys[0, head // 3, own] @ queries[0, head, query] * 0.5).softmax(0)
            torch.testing.assert_close(output[0, head, query], weights @ values[0, head // 3, own])


def test_a_long_run_of_queries_is_tallied_in_blocks_and_its_padding_left_out():
    torch.manual_seed(0)
    queries, (keys, values) = torch.randn(2, 4, 300, 8), torch.randn(2, 2, 2, 320, 8)
    visible, real = visibility(queries, keys, None), torch.arange(300) < torch.tensor([[300], [140]])
    output, received = attend_and_tally(queries, keys, values, visible, real, 0.5)
    torch.testing.assert_close(output[0], attend(queries, keys, values, visible, 0.5)[0])
    torch.testing.assert_close(received.sum(-1), torch.tensor([[600.0, 600.0], [280.0, 280.0]]))
