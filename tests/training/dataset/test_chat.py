import csv
import json

import pyarrow
import pyarrow.parquet
import pytest

from rehit.core.errors import ConfigError, InputError
from rehit.training import TokenDataset, build_dataset
from tests.training.conftest import CHAT_TEMPLATE, write_jsonl

TURNS = [
    ("system", "be stale"),
    ("user", "café 猫"),
    ("assistant", "café 猫"),
    ("user", "12"),
    ("assistant", "12 ."),
]
CHAT = [{"role": role, "content": content} for role, content in TURNS]
MARKED = CHAT_TEMPLATE.replace(
    "{{ m.content }}<|end|>",
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|end|>{% endgeneration %}"
    "{% else %}{{ m.content }}<|end|>{% endif %}",
)
THINKS_IN_THE_LAST_TURN = CHAT_TEMPLATE.replace(
    "{{ m.content }}", "{% if loop.last and m.role == 'assistant' %}<think>{% endif %}{{ m.content }}"
)
NO_GENERATION_PROMPT = CHAT_TEMPLATE.partition("{% if add")[0]


def learned(tokenizer, item):
    return tokenizer.decode(item["labels"][item["labels"] != -100])


@pytest.mark.parametrize(
    ("template", "answers"),
    [
        (None, "café 猫<|end|>\n12 .<|end|>\n"),
        (MARKED, "café 猫<|end|>12 .<|end|>"),
        (THINKS_IN_THE_LAST_TURN, "café 猫<|end|><think>12 .<|end|>\n"),
        (NO_GENERATION_PROMPT, "café 猫<|end|>12 .<|end|>"),
    ],
    ids=["own", "marked", "thinking", "no prompt"],
)
def test_only_the_assistants_turns_count_in_the_loss(build, tokenizer, tmp_path, template, answers):
    build(write_jsonl(tmp_path / "a.jsonl", [CHAT], "messages"), chat=True, chat_template=template)
    item = TokenDataset(tmp_path / "out", labels=True)[0]
    assert item["input_ids"].tolist() == tokenizer.apply_chat_template(CHAT, chat_template=template).input_ids
    assert learned(tokenizer, item) == answers


def test_conversations_as_people_store_them(build, tmp_path):
    names = {"user": "human", "assistant": "gpt", "system": "system"}
    write_jsonl(tmp_path / "a.jsonl", [CHAT], "messages")
    write_jsonl(
        tmp_path / "b.jsonl", [[{"from": names[role], "value": text} for role, text in TURNS]], "messages"
    )
    with_a_name = [CHAT[0] | {"name": "x"}, *CHAT[1:]]
    pyarrow.parquet.write_table(pyarrow.table({"messages": [with_a_name]}), tmp_path / "c.parquet")
    with open(tmp_path / "d.csv", "w", newline="") as file:
        csv.writer(file).writerows([["Messages"], [json.dumps(CHAT)]])
    built = {build(path, chat=True).fingerprint for path in sorted(tmp_path.glob("?.*"))}
    assert built == {build(tmp_path / "a.jsonl", field="messages").fingerprint}


def test_masks_survive_packing_beside_plain_text(build, tokenizer, tmp_path, small_shards):
    build(write_jsonl(tmp_path / "a.jsonl", [CHAT, "the cache"] * 20))
    whole = [
        label for item in TokenDataset(tmp_path / "out", labels=True) for label in item["labels"].tolist()
    ]
    data = TokenDataset(tmp_path / "out", 70, packing="concat")
    assert [label for item in data for label in item["labels"].tolist()] == whole[: len(whole) // 70 * 70]
    assert learned(tokenizer, TokenDataset(tmp_path / "out", labels=True)[1]) == "the cache<|eos|>"


@pytest.mark.parametrize(
    ("chat", "cause"),
    [
        (CHAT[:2], "no assistant message"),
        (["hello"], "message 1 must be an object"),
        ([*CHAT, {"role": "user"}], "message 6 has no content"),
        ([*CHAT, {"role": "judge", "content": ""}], "template refuses the conversation: no judges"),
        ("hello", "not valid JSON"),
    ],
)
def test_a_bad_conversation_is_a_bad_row(build, tmp_path, chat, cause):
    template = (
        "{% if messages[-1].role == 'judge' %}{{ raise_exception('no judges') }}{% endif %}" + CHAT_TEMPLATE
    )
    path = write_jsonl(tmp_path / "a.jsonl", [CHAT, chat], "messages")
    with pytest.raises(InputError, match=f"line 2: .*{cause}"):
        build(path, chat=True, chat_template=template)
    assert build(path, chat=True, chat_template=template, skip_bad=True).documents == 1


def test_a_missing_or_broken_template_is_not_a_row_to_skip(build, tokenizer_file, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [CHAT])
    with pytest.raises(ConfigError, match="no chat template"):
        build_dataset(path, tokenizer_file, tmp_path / "out", skip_bad=True)
    with pytest.raises(ConfigError, match="not valid Jinja"):
        build(path, chat_template="{% for", skip_bad=True)


def test_the_mask_holds_with_default_arguments(build, tokenizer, tmp_path):
    out = build(write_jsonl(tmp_path / "a.jsonl", [CHAT] * 3, "messages"), chat=True).out
    for data in (TokenDataset(out), TokenDataset(out, 128)):
        assert [learned(tokenizer, item) for item in data] == ["café 猫<|end|>\n12 .<|end|>\n"] * 3
    assert next(iter(TokenDataset(out, 128).loader(3))).keys() == {"input_ids", "labels", "attention_mask"}
    assert TokenDataset(out, 16, labels=False)[0].shape == (16,)


@pytest.mark.parametrize("packing", [None, "whole", "concat"])
def test_conversations_longer_than_a_row_are_counted_and_refused(build, tokenizer, tmp_path, packing):
    def chat(question, answer):
        return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]

    chats = [chat("the", "12"), chat("cache " * 200, "3.5"), chat("each", "stale " * 200)]
    out = build(write_jsonl(tmp_path / "a.jsonl", chats, "messages"), chat=True).out
    with pytest.raises(
        ConfigError, match=r"2 of 3 conversations are longer than seq_len=40; the longest has"
    ):
        TokenDataset(out, 40, packing=packing)
    cut = TokenDataset(out, 40, packing=packing, too_long="truncate")
    assert cut.num_too_long == 2 and all((item["labels"][1:] != -100).any() for item in cut)
    if packing != "concat":
        assert len(cut) == 2
        kept = TokenDataset(out, 40, packing=packing, too_long="drop", shuffle=True)
        assert [learned(tokenizer, item) for item in kept] == ["12<|end|>\n"]
        with pytest.raises(ConfigError, match="no row is left"):
            TokenDataset(out, 3, packing=packing, too_long="truncate")
