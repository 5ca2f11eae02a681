import pytest
import torch

from rehit.core.errors import ConfigError
from rehit.engine.pruning import METHODS, make_pruner
from rehit.kv import compress
from tests.engine.models import Job, mean_kl, run_all, tokens


@pytest.mark.parametrize("method", ["snapkv", "streaming", "merge"])
def test_the_engine_prunes_as_the_library_does(open_runtime, tiny_truth, method):
    runtime, prompt, answer = open_runtime(prune=method, keep=0.4), tokens(250), tokens(6, seed=1)
    job = Job(runtime, prompt, forced=answer)
    run_all(runtime)
    with torch.no_grad(), compress(tiny_truth, method, keep=0.4):
        cache = tiny_truth(torch.tensor([prompt])).cache
        expected = tiny_truth(torch.tensor([answer[:-1]]), cache=cache).logits[0].numpy()
    assert mean_kl(expected, job.logits[1:]) < job.kl_from(tiny_truth) / 20


@pytest.mark.parametrize("method", METHODS)
def test_only_exact_pages_are_reused_and_the_answer_repeats(open_engine, method):
    engine, prompt = open_engine(prune=method, keep=0.3), "the cat is on a mat\n" * 12
    first = engine.generate(prompt, max_tokens=40, ignore_eos=True)
    again = engine.generate(prompt, max_tokens=40, ignore_eos=True)
    assert again.token_ids[:8] == first.token_ids[:8]
    assert 0 < engine.generate(prompt + first.text * 2, max_tokens=1).cached_tokens <= first.prompt_tokens


def test_pruned_pages_let_more_requests_run_at_once(open_runtime):
    def most_at_once(**options):
        page_bytes = open_runtime().backend.memory.layout.exact_bytes
        runtime, most = open_runtime(pool_size=16 * page_bytes, **options), 0
        for seed in range(4):
            Job(runtime, tokens(270, seed), max_tokens=12)
        while runtime.scheduler.has_work:
            runtime.scheduler.step()
            most = max(most, len(runtime.scheduler.running))
        return most

    assert most_at_once(prune="snapkv", keep=0.25) >= 3 * most_at_once()


def test_short_prompts_are_spared():
    pruner = make_pruner("snapkv", 0.1, str)
    assert [pruner.kept(length) for length in (10, 64, 300, 2000)] == [10, 64, 64, 200]


def test_bad_settings_name_the_choices(open_engine):
    with pytest.raises(ConfigError, match="one of snapkv, streaming"):
        open_engine(prune="kvzip")
    with pytest.raises(ConfigError, match=r"\(0, 1\]"):
        open_engine(prune="snapkv", keep=0)
