import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from msgspec.structs import replace

from rehit.core.entry import Selector
from rehit.core.errors import ConfigError
from rehit.kv import compress, reuse
from rehit.stores.factory import open_store
from tests.kv.prefixes.families import ATTENTION, RECURRENT, WINDOW, decoder
from tests.kv.tiny import assert_close, generated_logits, left_padded, text_ids

PREFIX = text_ids(100)


def asked(seed, length=9):
    question = text_ids(length, seed)
    question[0, 0] = seed  # so that questions part at once
    return torch.cat([PREFIX, question], dim=1)


@pytest.fixture
def reused(tmp_path):
    """Generates in a block of its own, checks the logits against a cold run, and gives the tokens reused."""

    def reused(model, ids=PREFIX, block={}, **inputs):  # noqa: B006
        inputs = {"input_ids": ids, **inputs}
        expected = generated_logits(model, **inputs)
        with reuse(model, tmp_path, **block) as kv:
            assert_close(generated_logits(model, **inputs), expected)
        return kv.cached_tokens

    return reused


@pytest.mark.parametrize("kind", ATTENTION | RECURRENT)
def test_a_prefix_serves_other_questions_and_the_next_turn(reused, tmp_path, kind, caplog):
    model = decoder(kind)
    assert [reused(model, asked(seed)) for seed in (1, 2, 1)] == [0, 96, 96]
    assert reused(decoder(kind), asked(3, 40)) == 96
    with reuse(model, tmp_path):
        answered = model.generate(asked(1), attention_mask=torch.ones_like(asked(1)), max_new_tokens=40)
    assert reused(model, torch.cat([answered, text_ids(5)], dim=1)) == 144
    assert "uncached" not in caplog.text


@pytest.mark.parametrize("kind", ["llama", "lfm2"])
def test_16_bits_under_inference_mode_agree_up_to_rounding(tmp_path, kind):
    model = decoder(kind).bfloat16()
    with torch.inference_mode(), reuse(model, tmp_path) as kv:
        cold, warm = (generated_logits(model, 1, input_ids=PREFIX) for _ in range(2))
    assert kv.cached_tokens == 96 and (cold - warm).norm() < 0.05 * cold.norm()


def test_a_prompt_that_is_wholly_stored_still_computes_its_last_token(reused):
    assert [reused(decoder(), PREFIX[:, :64]) for _ in range(2)] == [0, 63]
    assert [reused(decoder("lfm2"), PREFIX[:, :64]) for _ in range(2)] == [0, 48]


def test_a_recurrent_model_takes_a_snapshot_where_two_prompts_part(reused):
    model = decoder("qwen3_next")
    assert [reused(model, asked(seed, 100)) for seed in (1, 2, 3)] == [0, 0, 96]
    assert reused(model, asked(4), num_beams=2) == 2 * 96


@pytest.mark.parametrize("kind", ["mistral", "gemma3_text"])
def test_lengths_around_a_sliding_window(reused, kind):
    model = decoder(kind, sliding_window=32)
    reused(model)
    assert [reused(model, PREFIX[:, :length]) for length in (WINDOW, 31, 32, 33, 49)] == [16, 16, 31, 32, 48]


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma3_text"])
def test_a_left_padded_batch_shares_pages_with_single_prompts(reused, kind):
    model, batch = decoder(kind), left_padded([asked(1, 30), asked(2), PREFIX[:, :50], asked(2)])
    ids = batch.pop("input_ids")
    assert reused(model, ids, **batch) == 0
    assert reused(model, asked(1, 31)) == 128
    assert reused(model, ids, **batch) == 117 + 96 + 37 + 96


def test_beams_and_samples_start_from_the_prefix_and_store_only_it(reused, tmp_path):
    model = decoder()
    assert [reused(model, steps=30, num_beams=3) for _ in range(2)] == [0, 3 * 96]
    with open_store(tmp_path) as store:
        assert store.holdings()["kv"].entries == 6

    def sampled():
        torch.manual_seed(1)
        return model.generate(PREFIX, do_sample=True, num_return_sequences=2, max_new_tokens=8)

    expected = sampled()
    with reuse(model, tmp_path):
        assert torch.equal(sampled(), expected)


def test_a_long_answer_and_a_prompt_in_chunks_are_stored_whole(reused, tmp_path):
    model = decoder()
    with reuse(model, tmp_path):
        answered = model.generate(PREFIX, max_new_tokens=300, prefill_chunk_size=40)
    assert reused(model, answered) == 384


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.model.layers[0].mlp.up_proj.weight.data[3, 5].add_(1),
        lambda model: model.double(),
        lambda model: model.model.rotary_emb.inv_freq.mul_(2),
        lambda model: setattr(model.model.layers[0].self_attn, "scaling", 1.0),
        lambda model: setattr(model.config, "sliding_window", 8),
    ],
    ids=["one weight", "dtype", "rope", "attribute", "config"],
)
def test_a_model_that_changes_inside_the_block_misses(tmp_path, change):
    model, twin = decoder("mistral"), decoder("mistral")
    change(twin)
    with reuse(model, tmp_path) as kv:
        generated_logits(model, input_ids=PREFIX)
        change(model)
        assert_close(generated_logits(model, input_ids=PREFIX), generated_logits(twin, input_ids=PREFIX))
    assert kv.cached_tokens == 0


def test_adapters_count_by_their_weights_and_not_their_names(reused):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(target_modules=["k_proj", "v_proj"], init_lora_weights=False)
    model = get_peft_model(decoder(), config, "a")
    model.add_adapter("b", config)
    counts = []
    for name in "aba":
        model.set_adapter(name)
        counts.append(reused(model.eval()))
    with model.disable_adapter():
        counts.append(reused(model))
    model.base_model.model.model.layers[0].self_attn.k_proj.lora_B["a"].weight.data.mul_(2)
    counts += reused(model), reused(model, adapter_names=["b"])
    assert counts == [0, 0, 96, 0, 0, 0]


@pytest.mark.parametrize("rope", ["dynamic", "longrope"])
def test_a_rotary_embedding_that_changes_with_the_length_is_reused_only_before_that(reused, rope):
    factors = {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "original_max_position_embeddings": 64}
    parameters = {"rope_type": rope, "rope_theta": 1e4, "factor": 4.0} | (
        factors if rope == "longrope" else {}
    )
    model = decoder(rope_parameters=parameters, max_position_embeddings=64 if rope == "dynamic" else 256)
    assert [reused(model, PREFIX[:, :length], steps=1) for length in (50, 50, 100, 100)] == [0, 48, 0, 0]


def test_an_observing_hook_sees_only_the_tokens_computed(tmp_path):
    model, seen = decoder(), []

    def count(_, args):
        seen.append(args[0].shape[1])

    model.get_input_embeddings().register_forward_pre_hook(count)
    for expected in (109, 13):
        seen.clear()
        with reuse(model, tmp_path):
            model.generate(asked(1), max_new_tokens=1)
        assert sum(seen) == expected
    assert list(model.get_input_embeddings()._forward_pre_hooks.values()) == [count]
    assert "generate" not in vars(model) and not model._forward_hooks and not model._forward_pre_hooks


@pytest.mark.parametrize(
    "steer",
    [lambda _, __, output: output + 1, lambda _, __, output: output.add_(1) is None or None],
    ids=["returns", "in place"],
)
def test_a_hook_that_steers_neither_reads_nor_writes_pages(reused, steer, caplog):
    model = decoder()
    reused(model)
    with model.model.layers[0].mlp.register_forward_hook(steer):
        assert [reused(model, asked(1, 60)) for _ in range(2)] == [0, 0]
    assert "a forward hook changes" in caplog.text
    assert reused(model, asked(1, 60)) == 96


def test_what_cannot_be_keyed_runs_uncached(reused, tmp_path, caplog):
    model = decoder()
    reused(model)
    right_padded = torch.ones_like(PREFIX)
    right_padded[:, -3:] = 0
    for inputs in (
        {"inputs_embeds": model.get_input_embeddings()(PREFIX) * 2},
        {"attention_mask": right_padded},
        {"position_ids": torch.arange(100)[None] * 2},
        {"use_cache": False},
        {"cache_implementation": "static"},
        {"output_hidden_states": True},
        {"prompt_lookup_num_tokens": 3},
    ):
        assert reused(model, **inputs) == 0
    plain = model.model.layers[0].mlp.forward
    model.model.layers[0].mlp.forward = lambda hidden: plain(hidden) * 2
    assert reused(model) == 0
    assert "is given inputs_embeds" in caplog.text and "cannot be known" in caplog.text


def test_a_model_that_continues_its_cache_wrongly_stores_nothing(reused, caplog):
    model = decoder("mamba", initializer_range=0.02).bfloat16()  # so that rounding hides the fault
    assert [reused(model, PREFIX[:, :40]) for _ in range(2)] == [0, 0]
    assert "in a trial" in caplog.text


def test_lossy_pages_are_never_stored_or_mixed_with_exact_ones(reused, tmp_path):
    model = decoder()
    with compress(model, "streaming", keep=0.2):
        assert reused(model) == 0
    assert reused(model) == 0


def test_tenants_are_apart_and_a_purge_finds_pages(reused, tmp_path):
    model = decoder("lfm2")
    blocks = [{"tenant": "a"}, {"tenant": "b"}, {}, {"tenant": "a", "tags": ["docs"]}]
    assert [reused(model, block=block) for block in blocks] == [0, 0, 0, 96]
    with open_store(tmp_path) as store:
        assert store.purge(Selector(tags=("docs",))) and store.purge(Selector(tenant="b"))
        assert not list(store.scan(Selector(tenant="a")))
    assert [reused(model, block=block) for block in blocks[:3]] == [0, 0, 96]


def test_a_damaged_page_ends_the_prefix_and_is_replaced(reused, tmp_path):
    model = decoder()
    reused(model)
    with open_store(tmp_path) as store:
        pages = list(store.scan(Selector(layer="kv")))
        store.put(replace(pages[3], value=pages[2].value))
    assert reused(model) < 96 == reused(model)


def test_threads_generate_at_once_in_one_block(tmp_path):
    model, prompts = decoder(), [asked(seed, 20) for seed in (1, 2, 3, 1, 2, 3)]
    expected = [generated_logits(model, 20, input_ids=ids) for ids in prompts]
    with reuse(model, tmp_path) as kv, ThreadPoolExecutor(3) as pool:
        assert_close(
            list(pool.map(lambda ids: generated_logits(model, 20, input_ids=ids), prompts)), expected
        )
    assert kv.cached_tokens >= 3 * 96


def test_another_process_hits_under_encryption(reused, tmp_path, monkeypatch):
    monkeypatch.setenv("REHIT_ENCRYPTION_KEY", "A" * 43 + "=")
    decoder().save_pretrained(tmp_path / "model")
    program = (
        "import sys, rehit, torch, transformers\n"
        "model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1] + '/model')\n"
        "with rehit.kv.reuse(model, sys.argv[1]):\n"
        f"    model.generate(torch.tensor({PREFIX.tolist()}), max_new_tokens=1)"
    )
    subprocess.run(
        [sys.executable, "-c", program, tmp_path], env=os.environ | {"PYTHONHASHSEED": "7"}, check=True
    )
    assert reused(type(decoder()).from_pretrained(tmp_path / "model")) == 96


def test_wrong_arguments_name_the_cause(tmp_path, monkeypatch, reused):
    model = decoder()
    for arguments, cause in [
        ({"model": torch.nn.Linear(1, 1)}, "takes a transformers model"),
        ({"store": 5}, "store must be"),
        ({"tenant": ""}, "tenant must be"),
        ({"tags": [1]}, "tags must be"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            reuse(**{"model": model, **arguments})
    with reuse(model, tmp_path), pytest.raises(ConfigError, match="already"), reuse(model, tmp_path):
        pass
    monkeypatch.setenv("REHIT_DISABLE", "1")
    assert [reused(model), reused(model)] == [0, 0]
