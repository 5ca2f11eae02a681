"""Fine-tune an embedding model on one large contrastive batch, with hard negatives from a cached search.

GradCache and checkpointing give the losses of the full batch. Gradient accumulation does not: each
question meets only its own chunk's negatives, which is an easier task. Dropout is off, so that rows compare.
"""

import torch
from common import Comparison, command_line, stock
from torch.nn.functional import cross_entropy, normalize
from transformers import AutoModel, AutoTokenizer

from rehit.training import RetrievalCache, grad_cache_backward

CHUNK_SIZE = 8


def mean_pool(output, inputs):
    return normalize((output.last_hidden_state * inputs["attention_mask"][..., None]).sum(1))


def contrastive(questions, answers, negatives):
    return cross_entropy(10 * questions @ torch.cat([answers, negatives]).T, torch.arange(len(questions)))


def main(args):
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    questions, answers = map(list, zip(*stock(args.examples), strict=True))
    decoys = [question.replace("Where is", "We have a poster of").rstrip("?") for question in questions]
    comparison = Comparison(args.epochs, learning_rate=5e-5)

    def tokens(texts):
        return dict(tokenizer(texts, padding=True, return_tensors="pt"))

    def embed(model, inputs):
        return mean_pool(model(**inputs), inputs)

    miner = AutoModel.from_pretrained(args.model).requires_grad_(False).eval()

    def search(queries, k):
        return (embed(miner, tokens(queries)) @ embed(miner, tokens(decoys)).T).topk(k).indices.tolist()

    def in_one_batch(model, sides):
        loss = contrastive(*(embed(model, side) for side in sides))
        loss.backward()
        return loss.item()

    def by_accumulation(model, sides):
        starts, total = range(0, len(questions), CHUNK_SIZE), 0.0
        for start in starts:
            chunks = [{key: rows[start : start + CHUNK_SIZE] for key, rows in side.items()} for side in sides]
            loss = contrastive(*(embed(model, chunk) for chunk in chunks)) / len(starts)
            loss.backward()
            total += loss.item()
        return total

    def by_grad_cache(model, sides):
        pairs = [(model, side) for side in sides]
        return grad_cache_backward(contrastive, *pairs, chunk_size=CHUNK_SIZE, pool=mean_pool).item()

    def train(name, backward, search=search, checkpointing=False):
        no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        model = AutoModel.from_pretrained(args.model, **no_dropout).train()
        if checkpointing:
            model.activation_checkpointing_enable()

        def batches(_):
            negatives = [decoys[ids[0]] for ids in search(questions, k=1)]
            return [[tokens(questions), tokens(answers), tokens(negatives)]]

        comparison.run(name, model, batches, lambda sides: backward(model, sides))

    train("no caches", in_one_batch)
    train("gradient accumulation", by_accumulation)
    train("activation checkpointing", in_one_batch, checkpointing=True)
    cached = RetrievalCache(
        search, args.folder / "store", retriever=args.model, index=f"decoys-{len(decoys)}"
    )
    train("GradCache, cached search", by_grad_cache, cached)
    comparison.show()


if __name__ == "__main__":
    with command_line(__doc__, "sentence-transformers/all-MiniLM-L6-v2", examples=64) as arguments:
        main(arguments)
