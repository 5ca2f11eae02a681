import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, default_collate

from rehit.core.errors import ConfigError
from rehit.training import TokenDataset
from rehit.training.dataset.order import shuffled
from tests.training.conftest import sentences, tiny_decoder, write_jsonl

TEXTS = sentences(60)


@pytest.fixture
def out(build, tmp_path, small_shards):
    return build(write_jsonl(tmp_path / "a.jsonl", TEXTS)).out


def rows(data):
    return [tuple(item.tolist()) for item in data]


def test_it_describes_its_build(build, tmp_path, expected):
    report = build(write_jsonl(tmp_path / "a.jsonl", TEXTS))
    data = TokenDataset(report.out, 16)
    num_tokens = sum(map(len, expected(TEXTS)))
    assert (data.seq_len, data.num_tokens, data.fingerprint) == (16, num_tokens, report.fingerprint)


def test_rows_are_the_corpus_in_order(out, expected):
    flat = [token for document in expected(TEXTS) for token in document]
    for seq_len in (16, 700):  # the second spans whole shards
        data = TokenDataset(out, seq_len)
        assert rows(data) == [
            tuple(flat[at : at + seq_len]) for at in range(0, len(flat) - seq_len + 1, seq_len)
        ]
    assert data[0].dtype == torch.int64
    assert torch.equal(data[-1], data[len(data) - 1])


def test_one_document_a_row_is_padded_or_truncated(out, expected):
    for item, ids in zip(TokenDataset(out, 16, packing="none", labels=True), expected(TEXTS), strict=True):
        kept = ids[:16]
        assert item["input_ids"][item["attention_mask"] == 1].tolist() == kept
        assert item["labels"].tolist() == kept + [-100] * (16 - len(kept))


def test_whole_documents_packed_together_give_the_loss_of_each_alone(out, expected):
    model, documents = tiny_decoder(), [torch.tensor([ids]) for ids in expected(TEXTS)]
    data = TokenDataset(out, 64, packing="whole", labels=True)
    batch = next(iter(DataLoader(data, len(data))))
    with torch.no_grad():
        alone = sum(model(ids, labels=ids).loss * (ids.shape[1] - 1) for ids in documents)
        packed = model(**batch, use_cache=False).loss * (batch["labels"] != -100).sum()
    assert len(data) < len(documents) / 2
    assert packed.item() == pytest.approx(alone.item(), rel=1e-6)


@given(st.integers(1, 3000), st.integers(-5, 2**70), st.integers(0, 9))
def test_a_shuffle_is_a_permutation(size, seed, epoch):
    assert sorted(shuffled(range(size), size, seed, epoch)) == list(range(size))


def test_a_shuffle_leaves_no_trace_of_the_order():
    order = shuffled(range(50_000), 50_000, 0, 0)
    assert abs(np.corrcoef(order, np.arange(50_000))[0, 1]) < 0.02
    assert abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.02


def test_the_order_depends_on_seed_and_epoch_alone(out):
    data = TokenDataset(out, 16, shuffle=True, seed=1)
    first = rows(data)
    assert (
        first == rows(TokenDataset(out, 16, shuffle=True, seed=1)) == rows(pickle.loads(pickle.dumps(data)))
    )
    data.set_epoch(1)
    orders = [
        first,
        rows(data),
        rows(TokenDataset(out, 16, shuffle=True, seed=2)),
        rows(TokenDataset(out, 16)),
    ]
    assert len(set(map(tuple, orders))) == 4
    assert all(sorted(order) == sorted(first) for order in orders)


def test_ranks_share_an_epoch_and_may_resume_it_at_another_world_size(out):
    everything = rows(TokenDataset(out, 16, shuffle=True))
    for world_size, consumed in [(2, 0), (3, 10)]:
        shares = [
            TokenDataset(out, 16, shuffle=True, rank=n, world_size=world_size) for n in range(world_size)
        ]
        for share in shares:
            share.set_epoch(0, consumed)
        seen = [row for step in zip(*map(rows, shares), strict=True) for row in step]
        assert seen == everything[consumed:][: len(seen)]
        assert len(everything) - consumed - len(seen) < world_size


@pytest.mark.parametrize("make", [DataLoader, TokenDataset.loader])
def test_persistent_workers_follow_the_epoch_and_see_each_row_once(out, make):
    data = TokenDataset(out, 16, shuffle=True)
    loader = make(data, 8, num_workers=2, persistent_workers=True)
    for epoch, consumed in [(0, 0), (1, 24)]:
        data.set_epoch(epoch, consumed)
        assert rows(torch.cat(list(loader))) == rows(data)


@pytest.mark.parametrize("packing", ["concat", "whole", "none"])
@pytest.mark.parametrize("drop_last", [False, True])
def test_its_own_loader_gives_the_usual_batches(out, packing, drop_last, monkeypatch):
    monkeypatch.setattr("rehit.training.dataset.loader._TOKENS_A_READ", 500)
    data = TokenDataset(out, 32, packing=packing, labels=True, shuffle=True)
    usual = list(DataLoader(data, 7, drop_last=drop_last))
    torch.testing.assert_close(list(data.loader(7, drop_last=drop_last)), usual)
    assert len(data.loader(7, drop_last=drop_last)) == len(usual)


def test_rows_do_not_depend_on_how_they_are_asked_for(out, monkeypatch):
    in_one_block = rows(TokenDataset(out, 4, shuffle=True))
    monkeypatch.setattr("rehit.training.dataset.tokens._BLOCK", 10)
    data = TokenDataset(out, 4, shuffle=True)
    assert rows(torch.cat(list(data.loader(7)))) == in_one_block
    assert rows(data.__getitems__([99, 0, 50])) == [in_one_block[index] for index in (99, 0, 50)]


def test_an_open_data_set_outlives_a_rebuild(out, build, tmp_path):
    data = TokenDataset(out, 16)
    before = rows(TokenDataset(out, 16))
    build(write_jsonl(tmp_path / "a.jsonl", ["something else"]))
    assert rows(data) == before


def test_wrong_arguments_name_the_cause(out):
    for settings, cause in [
        ({"seq_len": 0}, "seq_len must be"),
        ({"seq_len": 10**6}, "fewer than one seq_len"),
        ({"shuffle": True, "seed": None}, "seed must be"),
        ({"packing": "tight"}, "packing must be"),
        ({"rank": 2, "world_size": 2}, "below world_size"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            TokenDataset(out, **settings)


def test_the_trainer_gives_the_losses_of_uncached_data_and_resumes(out, expected, tmp_path, monkeypatch):
    from accelerate.state import AcceleratorState
    from transformers import Trainer, TrainingArguments

    def losses(data, **resuming):
        arguments = TrainingArguments(
            tmp_path / "run", max_steps=4, logging_steps=1, save_steps=2, use_cpu=True, disable_tqdm=True
        )
        trainer = Trainer(tiny_decoder(), arguments, train_dataset=data)
        trainer.train(**resuming)
        return [record["loss"] for record in trainer.state.log_history if "loss" in record]

    flat = torch.tensor([token for document in expected(TEXTS) for token in document])
    uncached = [{"input_ids": row, "labels": row} for row in flat[: len(flat) // 16 * 16].view(-1, 16)]
    data = TokenDataset(out, 16, labels=True)
    try:
        assert (
            losses(uncached)
            == losses(data)
            == losses(data, resume_from_checkpoint=tmp_path / "run/checkpoint-2")
        )
        monkeypatch.setenv("WORLD_SIZE", "2")  # the Trainer splits over ranks, so the data set must not
        assert len(TokenDataset(out, 16, shuffle=True)) == len(uncached)
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    assert len(TokenDataset(out, 16, shuffle=True)) == len(uncached) // 2


def collate_and_change(items):
    batch = default_collate(items)
    batch["input_ids"][:, 0] = 2**40
    return {**batch, "first": items[0]["labels"], "half": batch["labels"] / 2}


@pytest.mark.parametrize("collate", [None, collate_and_change])
def test_a_worker_gives_the_same_plain_tensors(out, collate):
    data = TokenDataset(out, 32, packing="none", labels=True)
    batches = list(DataLoader(data, 7, num_workers=1, collate_fn=collate))
    torch.testing.assert_close(batches, list(DataLoader(data, 7, collate_fn=collate)), rtol=0, atol=0)
    assert {type(tensor) for batch in batches for tensor in batch.values()} == {torch.Tensor}
    assert not batches[0]["input_ids"].is_shared()  # shared memory is the slow way across
