"""Direct preference optimisation, with the reference model's log-probabilities computed once an example.

The same wrapper gives RLHF the reference's side of its KL penalty.
"""

import torch
from common import Comparison, command_line, stock
from torch.nn.functional import cross_entropy, logsigmoid
from transformers import AutoModelForCausalLM, AutoTokenizer

from rehit.training import FrozenFeatures

BATCH_SIZE, BETA = 4, 0.1


class LogProbs(torch.nn.Module):
    """One number an example, which is all that the cache has to keep: the log-probability of its answer."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, is_answer):
        logits = self.model(input_ids, attention_mask=attention_mask, use_cache=False).logits
        per_token = cross_entropy(logits[:, :-1].flatten(0, 1), input_ids[:, 1:].flatten(), reduction="none")
        return -(per_token.view(len(input_ids), -1) * is_answer[:, 1:]).sum(1)


def encoded(tokenizer, pairs):
    """The preferred answers, then as many unhelpful ones."""
    questions = [question for question, _ in pairs] * 2
    answers = [answer for _, answer in pairs] + ["I do not know."] * len(pairs)
    texts = [f"{question}\n{answer}" for question, answer in zip(questions, answers, strict=True)]
    batch = tokenizer(
        texts, padding=True, padding_side="right", return_offsets_mapping=True, return_tensors="pt"
    )
    is_answer = batch.offset_mapping[..., 0] > torch.tensor([[len(question)] for question in questions])
    return {"input_ids": batch.input_ids, "attention_mask": batch.attention_mask, "is_answer": is_answer}


def main(args):
    tokenizer, pairs = AutoTokenizer.from_pretrained(args.model), stock(args.examples)
    comparison = Comparison(args.epochs, learning_rate=1e-4)

    def load_model():
        return (
            LogProbs(AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32))
            .requires_grad_(False)
            .eval()
        )

    def batches(epoch):
        order = torch.randperm(len(pairs), generator=torch.Generator().manual_seed(epoch))
        return (encoded(tokenizer, [pairs[at] for at in part]) for part in order.split(BATCH_SIZE))

    def train(name, reference):
        policy = load_model()
        policy.model.base_model.layers[-2:].requires_grad_(True)

        def backward(batch):
            preferred, rejected = (policy(**batch) - reference(**batch)).chunk(2)
            loss = -logsigmoid(BETA * (preferred - rejected)).mean()
            loss.backward()
            return loss.item()

        comparison.run(name, policy, batches, backward)

    reference = load_model()
    train("no caches", reference)
    train("cached reference", FrozenFeatures(reference, args.folder / "store", ignore_padding=True))
    comparison.show()


if __name__ == "__main__":
    with command_line(__doc__, "HuggingFaceTB/SmolLM2-135M-Instruct", examples=16) as arguments:
        main(arguments)
