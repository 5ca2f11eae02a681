"""`Engine` as a user meets it: options, sampling, documents and bad input."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

from rehit.core.entry import Selector
from rehit.core.errors import ConfigError, InputError, RehitError
from rehit.stores.factory import open_store
from tests.engine.models import END, edit_json, num_used, tokens
from tests.engine.test_scheduler import PAGE_BYTES

DOCUMENT = "The café opens at nine.\nIt closes at five.\n" * 4


def test_a_batch_and_threads_give_what_single_calls_do(open_engine):
    prompts = [tokens(length, length) for length in (1, 40, 7, 130)]
    alone = [open_engine().generate(prompt, 12).token_ids for prompt in prompts]
    assert [output.token_ids for output in open_engine().generate_batch(prompts, 12)] == alone
    with ThreadPoolExecutor(4) as threads:
        outputs = threads.map(open_engine(threads=2).generate, prompts, [12] * 4)
    assert [output.token_ids for output in outputs] == alone


def test_text_ids_and_arrays_are_the_same_prompt(open_engine):
    engine = open_engine()
    token_ids = engine._runtime.vocabulary.encode("héllo")
    outputs = engine.generate_batch(["héllo", token_ids, np.array(token_ids)], 20)
    assert outputs[0].token_ids == outputs[1].token_ids == outputs[2].token_ids
    assert outputs[0].text == engine._runtime.vocabulary.decode(outputs[0].token_ids)
    assert (outputs[0].prompt_tokens, outputs[0].finish_reason) == (6, "length")


def test_a_seed_repeats_warm_or_cold(open_engine):
    engine = open_engine()
    first, again, other, unseeded = (
        engine.generate(tokens(50), 30, temperature=1, seed=seed).token_ids for seed in (-1, -1, 2, None)
    )
    assert first == again
    assert len({tuple(first), tuple(other), tuple(unseeded)}) == 3


def test_the_end_token_stops_generation_unless_ignored(tiny, open_engine, tmp_path):
    whole = open_engine().generate(tokens(9), 6).token_ids
    edit_json(shutil.copytree(tiny, tmp_path / "m") / "generation_config.json", eos_token_id=[END, whole[2]])
    engine = open_engine(tmp_path / "m")
    ended = engine.generate(tokens(9), 6)
    assert (ended.token_ids, ended.finish_reason) == (whole[: whole.index(whole[2]) + 1], "stop")
    assert engine.generate(tokens(9), 6, ignore_eos=True).token_ids == whole


def test_an_answer_ends_where_the_model_does(open_engine):
    output = open_engine().generate(tokens(1020), 100, ignore_eos=True)
    assert (len(output.token_ids), output.finish_reason) == (4, "length")


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {}, "empty"),
        ([], {}, "empty"),
        ([1.5], {}, "list of token ids"),
        (None, {}, "list of token ids"),
        ([258], {}, "token id 258"),
        ([-1], {}, "token id -1"),
        ("\ud800", {}, "Unicode"),
        ([1] * 1024, {}, "1,024 tokens, and the model takes 1,024"),
        pytest.param("a" * 10**7, {}, "10,000,000 characters", id="huge"),
        ("a", {"max_tokens": -1}, "max_tokens"),
        ("a", {"temperature": float("nan")}, "temperature"),
        ("a", {"top_p": 2}, "top_p"),
        ("a", {"stop": [1]}, "stop"),
        ("a", {"tenant": 1}, "tenant"),
    ],
)
def test_a_bad_request_is_named_and_harms_nothing(prompt, options, message, open_engine):
    engine = open_engine()
    with pytest.raises(InputError, match=message):
        engine.generate(prompt, **options)
    assert engine.generate("a", 1).token_ids


def test_a_prompt_too_long_for_the_pool_says_so(open_engine):
    with pytest.raises(InputError, match="the pool holds 64"):
        open_engine(pool_size=2 * PAGE_BYTES).generate(tokens(64))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kv": "int2"}, "auto, int8, int4"),
        ({"weights": "int4"}, "auto, int8"),
        ({"max_batch": 0}, "max_batch"),
        ({"pool_size": 10}, "at least"),
        ({"pool_size": "lots"}, "pool_size"),
        ({"eviction": "random"}, "lru"),
        ({"speed": 11}, "no option 'speed'"),
        ({"context": "absent.txt"}, "absent.txt"),
    ],
)
def test_a_bad_option_is_named(options, message, open_engine):
    with pytest.raises(RehitError, match=message):
        open_engine(**options)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model_type": "t5", "architectures": ["T5Model"]}, "'t5' .T5Model.*supports llama"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "yarn"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"num_key_value_heads": 3}, "divide"),
        ({"num_hidden_layers": 3}, "lack layers.2"),
        ({"intermediate_size": 100}, "has the shape"),
        ({"vocab_size": "many"}, "vocab_size"),
    ],
)
def test_an_unsupported_model_is_named(fields, message, tiny, open_engine, tmp_path):
    edit_json(shutil.copytree(tiny, tmp_path / "m") / "config.json", **fields)
    with pytest.raises(ConfigError, match=message):
        open_engine(tmp_path / "m")


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_cut_file_is_named(name, tiny, open_engine, tmp_path):
    os.truncate(shutil.copytree(tiny, tmp_path / "m") / name, 50)
    with pytest.raises(ConfigError, match=f"cannot read .*{name}"):
        open_engine(tmp_path / "m")


def test_a_missing_folder_is_named(open_engine, tmp_path):
    with pytest.raises(ConfigError, match=r"absent.*not a folder"):
        open_engine(tmp_path / "absent")


def test_a_failed_step_fails_its_requests_and_not_the_engine(open_engine, monkeypatch):
    engine = open_engine()
    with monkeypatch.context() as patch:
        patch.setattr(engine._runtime.backend, "forward", lambda segments: 1 / 0)
        with pytest.raises(RehitError, match="ZeroDivisionError"):
            engine.generate(tokens(70))
    assert engine.generate(tokens(70), 1).cached_tokens == 0
    engine.close()
    with pytest.raises(RehitError, match="closed"):
        engine.generate("a")


def test_documents_are_read_once_for_every_tenant_and_stay(open_engine, tmp_path):
    (tmp_path / "a.txt").write_text(DOCUMENT, "utf-8")
    with open_store("memory") as store:
        engine = open_engine(context=tmp_path / "a.txt", store=store, pool_size=10 * PAGE_BYTES)
        first = engine.generate("When?", 4, tenant="a")
        assert first.cached_tokens == 192
        for seed in range(6):
            assert engine.generate(tokens(80, seed), 1, tenant=str(seed)).cached_tokens == 192
        store.purge(Selector())
        again = engine.generate("When?", 4, tenant="a")
    assert (again.cached_tokens, again.token_ids) == (192, first.token_ids)


def test_an_edit_is_noticed_even_with_the_same_size_and_date(open_engine, tmp_path):
    path = tmp_path / "a.txt"
    path.write_text(DOCUMENT, "utf-8")
    engine, before = open_engine(context=[path], pool_size=8 * PAGE_BYTES), path.stat()
    old, identity = engine.generate("When?", 8), engine._runtime.identity
    path.write_text(DOCUMENT.replace("nine", "noon"), "utf-8")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert engine._runtime.identity != identity
    new = engine.generate("When?", 8)
    assert new.token_ids == open_engine(context=[path]).generate("When?", 8).token_ids != old.token_ids
    assert num_used(engine._runtime.scheduler.pager.pool) == 6


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_document_saved_on_windows_reads_the_same(encoding, open_engine, tmp_path):
    (tmp_path / "a.txt").write_text(DOCUMENT, "utf-8")
    (tmp_path / "b.txt").write_text(DOCUMENT, encoding, newline="\r\n")
    assert len({open_engine(context=tmp_path / name)._runtime.identity for name in ("a.txt", "b.txt")}) == 1


def test_documents_that_do_not_fit_are_refused_at_the_start(open_engine, tmp_path):
    (tmp_path / "a.txt").write_text(DOCUMENT * 10, "utf-8")
    with pytest.raises(ConfigError, match="the context is too long"):
        open_engine(context=tmp_path / "a.txt")


def test_emptied_documents_let_go_of_their_pages(open_engine, tmp_path):
    (tmp_path / "a.txt").write_text(DOCUMENT, "utf-8")
    engine = open_engine(context=tmp_path / "a.txt")
    (tmp_path / "a.txt").write_text("")
    assert engine.generate("When?", 1).prompt_tokens == 5
    cache = engine._runtime.scheduler.pager.cache
    engine.close()
    assert (num_used(cache.pool), cache.pinned) == (0, set())


@pytest.mark.parametrize("mishap", ["purge", "failure"])
def test_documents_are_pinned_despite_a_mishap_while_they_are_read(mishap, open_engine, tmp_path):
    (tmp_path / "a.txt").write_text("")
    engine = open_engine(context=tmp_path / "a.txt", prefill_chunk=64)
    runtime, steps = engine._runtime, []
    forward, cache = runtime.backend.forward, runtime.scheduler.pager.cache

    def disturbed(segments):
        steps.append(segments)
        if len(steps) == 2:
            assert mishap == "purge"
            cache.purge(Selector(), runtime.clock())
        return forward(segments)

    runtime.backend.forward = disturbed
    (tmp_path / "a.txt").write_text(DOCUMENT, "utf-8")
    with suppress(RehitError):
        engine.generate("When?", 1)
    assert engine.generate("When?", 1, tenant="other").cached_tokens == 192
    engine.close()
    assert num_used(cache.pool) == len([cache.peek(key) for key in cache.pinned if cache.peek(key)]) == 6
