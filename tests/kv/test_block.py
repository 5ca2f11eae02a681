import subprocess
import sys

import pytest
import torch
import transformers

from rehit.core.errors import ConfigError, InputError
from rehit.kv import compress
from tests.kv import tiny
from tests.kv.tiny import assert_close, full_bytes, generated_logits, left_padded, text_ids


@pytest.fixture(params=["llama", "gpt2"])
def model(request):
    return tiny.model(request.param)


def test_new_positions_agree_with_those_of_the_kept_keys(model):
    ids = text_ids(210)
    visible = torch.ones(210, 210, dtype=torch.bool).tril()
    visible[200:, 4:104] = False
    expected = model(ids, attention_mask=visible[None, None]).logits[:, 200:]
    with compress(model, "streaming", keep=0.5):
        cache = model(ids[:, :200]).cache
        steps = [model(part, cache=cache).logits for part in ids[:, 200:].split([1, 8, 1], dim=1)]
    assert_close(torch.cat(steps, dim=1), expected)


@pytest.mark.parametrize("where", ["argument", "config", "model"])
def test_a_prompt_in_chunks_is_compressed_as_a_whole(where):
    model, ids = tiny.new_model(), text_ids(300)
    with compress(model, "snapkv", keep=0.2) as whole:
        expected = generated_logits(model, input_ids=ids)
    config = transformers.GenerationConfig(prefill_chunk_size=100)
    given = {"argument": {"prefill_chunk_size": 100}, "config": {"generation_config": config}, "model": {}}
    model.generation_config.prefill_chunk_size = 100 if where == "model" else None
    with compress(model, "snapkv", keep=0.2) as chunked:
        assert_close(generated_logits(model, input_ids=ids, **given[where]), expected)
    assert chunked.nbytes == whole.nbytes


def test_leaving_the_block_restores_the_model_even_after_an_error(model):
    def state():
        modules = [(set(vars(m)), len(m._forward_hooks), len(m._forward_pre_hooks)) for m in model.modules()]
        return (
            modules,
            model.config._attn_implementation,
            generated_logits(model, input_ids=text_ids(60)).tolist(),
        )

    before = state()
    with pytest.raises(IndexError), compress(model, "squeeze", keep=0.2):
        assert generated_logits(model, input_ids=text_ids(60)).tolist() != before[2]
        model(torch.tensor([[tiny.VOCABULARY]]))
    assert state() == before


@pytest.mark.parametrize("method", ["streaming", "h2o", "h2o+squeeze"])
def test_rolling_methods_hold_their_budget_while_generating(method):
    model = tiny.model()
    with compress(model, method, keep=0.25) as kv:
        generated_logits(model, steps=65, input_ids=text_ids(100))
    assert 0.23 < kv.nbytes / full_bytes(model, 164) <= 0.25


def test_beam_search_and_a_callers_own_cache_work(model):
    ids = text_ids(40)
    beams = model.generate(ids, num_beams=3, max_new_tokens=6)
    expected = model(ids).logits[:, -1:]
    with compress(model, "snapkv", keep=1):
        assert torch.equal(model.generate(ids, num_beams=3, max_new_tokens=6), beams)
        cache = transformers.DynamicCache()
        model(ids[:, :-1], cache=cache)
        assert_close(model(ids[:, -1:], cache=cache).logits, expected)
        assert_close(model(inputs_embeds=model.get_input_embeddings()(ids)).logits[:, -1:], expected)
        assert model(ids, use_cache=False).cache is None


def test_questions_follow_a_context_whether_or_not_they_repeat_it(model):
    context, questions = text_ids(80), [text_ids(9, seed=3), text_ids(4, seed=6)]
    whole = [torch.cat([context, question], dim=1) for question in questions]
    expected = generated_logits(model, **left_padded(whole))
    with compress(model, "kvzip", keep=1) as kv:
        kv.prefill(context[0].tolist())
        for rows in (whole, questions, [whole[0], questions[1]]):
            assert_close(generated_logits(model, **left_padded(rows)), expected)


def test_a_batch_of_contexts_serves_a_question_each(model):
    contexts, question = [text_ids(50), text_ids(30, seed=8)], text_ids(5, seed=2)
    expected = generated_logits(model, **left_padded([torch.cat([each, question], 1) for each in contexts]))
    with compress(model, "kvzip", keep=1) as kv:
        kv.prefill(**left_padded(contexts))
        assert_close(generated_logits(model, input_ids=question.expand(2, -1)), expected)
        with pytest.raises(InputError, match="3 prompts cannot follow 2 contexts"):
            model(question.expand(3, -1))


def test_a_question_shares_the_contexts_memory():
    model = tiny.model()
    with compress(model, "kvzip", keep=0.3) as kv:
        kv.prefill(text_ids(200))
        alone = kv.nbytes
        model(text_ids(5, seed=3))
    assert kv.nbytes == alone + full_bytes(model, 5)


def test_kvzip_fits_in_the_last_positions_of_a_model():
    model = tiny.model("gpt2")
    with compress(model, "kvzip", keep=0.3, tokenizer=tiny.tokenizer()) as kv:
        model(text_ids(505))
    assert 0.29 < kv.nbytes / full_bytes(model, 505) <= 0.3


def test_a_prompt_that_nearly_repeats_the_context_is_refused():
    model, context = tiny.model(), text_ids(80)
    with compress(model, "streaming") as kv:
        kv.prefill(context)
        with pytest.raises(InputError, match="departs from it at token 79"):
            model(torch.cat([context[:, :-1], context[:, -1:] + 1, context[:, :3]], dim=1))
        with pytest.raises(InputError, match="at least one token after it"):
            model(context)
        for bad in ("some text", [], [[0.5]], None):
            with pytest.raises(InputError, match="token ids"):
                kv.prefill(bad)


def test_a_lossy_cache_serves_no_other_settings():
    model, step = tiny.model(), text_ids(1)
    exact = model(text_ids(50)).cache
    with compress(model, "snapkv", keep=0.3):
        lossy = model(text_ids(50)).cache
        with pytest.raises(ConfigError, match="other settings"):
            model(step, cache=exact)
    with pytest.raises(ConfigError, match="only inside"):
        model(step, cache=lossy)
    with compress(model, "snapkv", keep=0.5), pytest.raises(ConfigError, match="other settings"):
        model(step, cache=lossy)
    with compress(model, "snapkv", keep=0.3):
        assert model(step, cache=lossy).logits.isfinite().all()


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("zip", {}, "Unknown compression method 'zip'.*streaming, h2o, .*aqua"),
        ([], {}, "The methods are"),
        (None, {}, "The methods are"),
        ([["int4"]], {}, "The methods are"),
        *[("h2o", {"keep": keep}, r"\(0, 1\]") for keep in (0, -1, 1.5, 30, float("nan"), "0.3", True)],
        (["h2o", "snapkv"], {}, "cannot be combined"),
        (["int4", "int8"], {}, "cannot be combined"),
        ("int4", {"keep": 0.5}, "combine it with one of: streaming"),
        (["xkv", "aqua"], {}, "same tokens in every layer"),
        ("stopwords", {}, "pass tokenizer="),
        ("int4", {"predictors": "file"}, "for the method aqua"),
        ("anchor", {"adapter": "file", "keep": 0.2}, "no keep"),
    ],
)
def test_bad_settings_name_the_choices(method, options, message):
    with pytest.raises(ConfigError, match=message):
        compress(tiny.model(), method, **options)


def test_an_unsupported_model_names_the_supported_ones():
    bert = transformers.BertModel(transformers.BertConfig(hidden_size=12, num_hidden_layers=1, vocab_size=9))
    for model in (bert, torch.nn.Linear(2, 2), "gpt2"):
        with pytest.raises(ConfigError, match="llama, mistral, qwen2, qwen3, gpt2"):
            compress(model, "int8")


def test_what_cannot_work_inside_a_block_says_so():
    model, ids = tiny.model(), text_ids(30)
    with compress(model, "kvzip"):
        with pytest.raises(ConfigError, match="already"), compress(model, "int4"):
            pass
        with pytest.raises(ConfigError, match="not StaticCache"):
            model(ids, cache=transformers.StaticCache(model.config, max_cache_len=40))
        with pytest.raises(ConfigError, match="cannot be cropped"):
            model(ids).cache.crop(-1)
        with pytest.raises(ConfigError, match="needs input_ids"):
            model(inputs_embeds=model.get_input_embeddings()(ids))
        with pytest.raises(InputError, match="all padding"):
            model(ids, attention_mask=torch.zeros_like(ids))
    windowed = tiny.new_model("mistral", sliding_window=16)
    with compress(windowed, "int8"), pytest.raises(InputError, match="sliding window of 16"):
        windowed(ids)


def test_without_torch_the_message_names_the_extra():
    script = "import sys; sys.modules['torch'] = None; import rehit.kv; rehit.kv.compress"
    assert (
        "needs the 'torch' extra"
        in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    )
