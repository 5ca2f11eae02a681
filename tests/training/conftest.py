import json
import random
import re

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

WORDS = re.split(" ", "the cache keeps each answer until stale café 猫 12 3.5 user assistant think , . \n")
CHAT_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def sentences(count, seed=0):
    chooser = random.Random(seed)
    return [f"{seed}.{n} " + " ".join(chooser.choices(WORDS, k=chooser.randint(1, 20))) for n in range(count)]


def write_jsonl(path, texts, field="text"):
    path.write_text("".join(json.dumps({field: text}) + "\n" for text in texts))
    return path


def documents_in(folder):
    from rehit.training import TokenDataset

    return [item.tolist() for item in TokenDataset(folder)]


def tiny_decoder(seed=0, kind="Llama", head="ForCausalLM", **settings):
    import torch
    import transformers

    torch.manual_seed(seed)
    sizes = {"vocab_size": 400, "hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2}
    if kind != "GPT2":
        sizes |= {"intermediate_size": 32, "num_key_value_heads": 2}
    config = getattr(transformers, f"{kind}Config")(
        pad_token_id=0, bos_token_id=0, eos_token_id=0, **sizes | settings
    )
    return getattr(transformers, kind + head)(config).eval()


@pytest.fixture(scope="session", autouse=True)
def one_thread():
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def tokenizer():
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    trainer = trainers.BpeTrainer(
        vocab_size=330,
        special_tokens=["<|eos|>", "<|start|>", "<|end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(sentences(200), trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|eos|>", pad_token="<|eos|>", chat_template=CHAT_TEMPLATE
    )


@pytest.fixture(scope="session")
def tokenizer_file(tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    tokenizer.save_pretrained(folder)
    return folder / "tokenizer.json"


@pytest.fixture
def expected(tokenizer):
    return lambda texts: [[*tokenizer(text).input_ids, tokenizer.eos_token_id] for text in texts]


@pytest.fixture
def build(tokenizer, tmp_path):
    from rehit.training import build_dataset

    return lambda files, out="out", **options: build_dataset(files, tokenizer, tmp_path / out, **options)


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr("rehit.training.dataset.writer.SHARD_CHARS", 1500)
