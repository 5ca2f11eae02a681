"""Fine-tune the top layers of a chat model, with and without token shards and cached lower layers.

Every row of the table has the same losses. Accumulation and checkpointing save memory; the caches save time.
"""

import json

import torch
from common import Comparison, command_line, stock
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from rehit.training import TokenDataset, build_dataset, cache_lower_layers

BATCH_SIZE, TRAINED_LAYERS = 8, 2


def load_model(name):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(False).eval()
    model.base_model.layers[-TRAINED_LAYERS:].requires_grad_(True).train()
    return model


def tokenised_now(tokenizer, chat, seq_len):
    """What the shards hold for a conversation, made the usual way."""
    ids = tokenizer.apply_chat_template(chat).input_ids
    prompt = tokenizer.apply_chat_template(chat[:-1], add_generation_prompt=True).input_ids
    padding = seq_len - len(ids)
    return {
        "input_ids": torch.tensor(ids + [tokenizer.pad_token_id] * padding),
        "labels": torch.tensor([-100] * len(prompt) + ids[len(prompt) :] + [-100] * padding),
        "attention_mask": torch.tensor([1] * len(ids) + [0] * padding),
    }


def main(args):
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    chats = [
        [
            {"role": role, "content": text}
            for role, text in zip(("system", "user", "assistant"), ("Help.", *pair), strict=True)
        ]
        for pair in stock(args.examples)
    ]
    (args.folder / "chats.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    build_dataset(args.folder / "chats.jsonl", tokenizer, args.folder / "tokens", chat=True)
    seq_len = max(map(len, TokenDataset(args.folder / "tokens", labels=False)))
    shards = TokenDataset(args.folder / "tokens", seq_len)
    comparison = Comparison(args.epochs, learning_rate=2e-4)

    def train(name, *, cached=False, micro_batch=BATCH_SIZE, checkpointing=False):
        model = load_model(args.model)
        if checkpointing:
            model.activation_checkpointing_enable()
            model.disable_input_require_grads()  # or the backward pass would go on through the frozen layers
        if cached:
            cache_lower_layers(model, model.config.num_hidden_layers - TRAINED_LAYERS, args.folder / "store")

        def batches(epoch):
            data = shards if cached else [tokenised_now(tokenizer, chat, seq_len) for chat in chats]
            return DataLoader(data, BATCH_SIZE, shuffle=True, generator=torch.Generator().manual_seed(epoch))

        def backward(batch):
            total, num_labels = 0.0, (batch["labels"][:, 1:] != -100).sum()
            for start in range(0, len(batch["labels"]), micro_batch):
                part = {key: tensor[start : start + micro_batch] for key, tensor in batch.items()}
                loss = model(**part, num_items_in_batch=num_labels, use_cache=False).loss
                loss.backward()
                total += loss.item()
            return total

        comparison.run(name, model, batches, backward)

    train("no caches")
    train("gradient accumulation", micro_batch=2)
    train("activation checkpointing", checkpointing=True)
    train("caches", cached=True)
    train("caches rerun, with both", cached=True, micro_batch=2, checkpointing=True)
    comparison.show()


if __name__ == "__main__":
    with command_line(__doc__, "HuggingFaceTB/SmolLM2-135M-Instruct", examples=24) as arguments:
        main(arguments)
