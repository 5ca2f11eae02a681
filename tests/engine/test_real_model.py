"""The default model itself."""

from pydoc_data.topics import topics

import pytest

from rehit.engine.options import DEFAULT_MODEL
from rehit.engine.text.template import Chat
from tests.engine.models import Job, load_truth, mean_kl, run, run_all, true_logits

PROSE = " ".join((topics["execmodel"] + topics["compound"]).split())[:15_000]


@pytest.fixture(scope="module")
def truth():
    return load_truth(DEFAULT_MODEL)


def test_logits_match_transformers_cold_warm_and_batched(open_runtime, truth):
    from transformers import AutoTokenizer

    runtime = open_runtime(DEFAULT_MODEL, threads=2, pool_size="50MB")
    messages = [{"role": "user", "content": f"Summarise this: {PROSE[:600]}"}]
    prompt = runtime.prompts.chat(Chat(messages)).token_ids
    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    assert prompt == tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)

    cold = run(runtime, prompt, max_tokens=24)
    warm, other = Job(runtime, prompt, max_tokens=24), Job(runtime, prompt[:50] + prompt[90:], max_tokens=24)
    run_all(runtime)
    assert (warm.cached_tokens, other.cached_tokens) == (len(prompt) - 1, 50)
    assert warm.token_ids() == cold.token_ids()
    assert max(job.kl_from(truth) for job in (cold, warm, other)) < 1e-4


def test_int4_pages_stay_near_the_truth_and_keep_a_hidden_fact(open_runtime, truth):
    runtime = open_runtime(DEFAULT_MODEL, threads=2, pool_size="100MB", kv="int4")
    encode = runtime.vocabulary.encode
    text = encode(PROSE)[:2000]
    job = run(runtime, text[:500], forced=text[500:600])
    assert mean_kl(true_logits(truth, text[:500], text[500:600]), job.logits) < 0.005

    haystack = text[:700] + encode("\n\nThe secret code is 48213.\n\n") + text[700:]
    found = run(runtime, haystack + encode("\n\nWhat is the secret code? The secret code is"), temperature=0)
    assert "48213" in runtime.vocabulary.decode(found.token_ids())
