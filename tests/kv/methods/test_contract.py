"""What every method owes, on a Llama and a GPT-2. A new method joins by its name in the recipe."""

import copy
import gc

import pytest
import torch

from rehit.kv import compress
from rehit.kv.compression.names import METHODS, QUANTISERS
from tests.kv import tiny
from tests.kv.tiny import assert_close, full_bytes, generated_logits, left_padded, text_ids

pytestmark = pytest.mark.filterwarnings("ignore:No predictors")

SELECTING = [name for name in METHODS if name not in QUANTISERS]
COMBINED = ["kvzip+int4", "h2o+squeeze+int8", "streaming+int4", "h2o+xkv+merge", "kvzip+xkv", "h2o+aqua"]
EVERY = [*METHODS, *COMBINED]


@pytest.fixture(params=["llama", "gpt2"])
def model(request):
    return tiny.model(request.param)


def block(model, method, keep=0.4):
    return compress(model, method, keep=None if method in QUANTISERS else keep, tokenizer=tiny.tokenizer())


def reachable_bytes(root):
    """All tensor memory that can be reached from an object, found without the cache's own accounting."""
    storages, seen, stack = {}, set(), [root]
    while stack:
        item = stack.pop()
        if isinstance(item, torch.Tensor):
            storages[item.untyped_storage().data_ptr()] = item.untyped_storage().nbytes()
        elif id(item) not in seen and not isinstance(item, type):
            seen.add(id(item))
            stack += gc.get_referents(item)
    return sum(storages.values())


@pytest.mark.parametrize("method", SELECTING)
def test_keeping_everything_gives_the_uncompressed_logits(model, method):
    inputs = left_padded([text_ids(50), text_ids(31, seed=3)])
    expected = generated_logits(model, **inputs)
    with block(model, method, keep=1):
        assert_close(generated_logits(model, **inputs), expected)


@pytest.mark.parametrize("kind", ["mistral", "qwen2", "qwen3"])
def test_the_other_model_types_run_true(kind):
    model = tiny.model(kind)
    expected = generated_logits(model, input_ids=text_ids(90))
    with block(model, "squeeze", keep=1):
        assert_close(generated_logits(model, input_ids=text_ids(90)), expected)
    with block(model, "kvzip+squeeze") as kv:
        model(text_ids(90))
    assert 0 < kv.nbytes <= 0.4 * full_bytes(model, 90)


@pytest.mark.parametrize("method", [name for name in SELECTING if name != "stopwords"])
@pytest.mark.parametrize("keep", [0.05, 0.3, 0.9])
def test_keep_bounds_the_bytes_and_is_used_up(model, method, keep):
    with block(model, method, keep) as kv:
        model(text_ids(200))
    assert keep - 0.02 <= kv.nbytes / full_bytes(model, 200) <= keep


@pytest.mark.parametrize("method", [name for name in EVERY if "aqua" not in name])
def test_nbytes_is_the_memory_that_the_cache_holds(method):
    model = tiny.model()
    with block(model, method) as kv:
        inputs = left_padded([text_ids(120), text_ids(70, seed=2)])
        cache = model.generate(**inputs, max_new_tokens=3, return_dict_in_generate=True).cache
    assert kv.nbytes == reachable_bytes(cache) < full_bytes(model, 122 + 72)


@pytest.mark.parametrize("method", EVERY)
def test_a_padded_batch_gives_what_each_prompt_gives_alone(model, method):
    rows, later = [text_ids(110), text_ids(61, seed=5)], text_ids(70, seed=9)

    def continued(inputs):
        """Past the point where new tokens are evicted and quantised."""
        mask = inputs["attention_mask"]
        cache = model(**inputs, position_ids=(mask.cumsum(1) - 1).clamp(min=0)).cache
        for ids in later.split([33, 1, 32, 4], dim=1):
            mask = torch.cat([mask, torch.ones_like(ids).expand(len(mask), -1)], dim=1)
            positions = mask.cumsum(1)[:, -ids.shape[1] :] - 1
            logits = model(ids.expand(len(mask), -1), cache=cache, position_ids=positions).logits
        return logits

    with block(model, method):
        together = continued(left_padded(rows))
        alone = torch.cat([continued(left_padded([row])) for row in rows])
    # Rounding to a grid can turn a last-bit difference into a whole step.
    tolerance = 0.03 if any(name in method for name in QUANTISERS) else 1e-4
    assert (together - alone).abs().mean() < tolerance


@pytest.mark.parametrize("method", EVERY)
def test_a_context_serves_each_question_as_if_it_were_the_first(method):
    model, context = tiny.model(), text_ids(120)
    first, second = text_ids(36, seed=7), text_ids(5, seed=11)
    with block(model, method) as kv:
        kv.prefill(context)
        expected = generated_logits(model, input_ids=second)
        generated_logits(model, input_ids=first)
        assert torch.equal(generated_logits(model, input_ids=second), expected)


@pytest.mark.parametrize("method", EVERY)
def test_the_shortest_prompts_work(method):
    model = tiny.model()
    with block(model, method) as kv:
        for length in (1, 5, 21):
            assert generated_logits(model, steps=2, input_ids=text_ids(length)).isfinite().all()
    assert kv.nbytes > 0


@pytest.mark.parametrize("method", ["h2o", "kvzip+int4", "snapkv+aqua"])
def test_reordering_a_cache_moves_all_of_a_sequence(method):
    model, step = tiny.model(), text_ids(3, seed=4).expand(2, -1)
    with block(model, method):
        cache = model(**left_padded([text_ids(100), text_ids(80, seed=2)])).cache
        swapped = copy.deepcopy(cache)
        swapped.reorder_cache(torch.tensor([1, 0]))
        assert_close(model(step, cache=swapped).logits, model(step, cache=cache).logits.flip(0))


@pytest.mark.parametrize("method", ["kvzip+int4", "h2o+merge", "aqua"])
def test_sixteen_bit_models_work(method):
    model = tiny.new_model().to(torch.bfloat16)
    with block(model, method):
        assert generated_logits(model, steps=35, input_ids=text_ids(80)).isfinite().all()
