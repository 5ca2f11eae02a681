"""One rank of a job that trains with and without the caches. It saves what test_two_ranks.py compares."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from tokenizers import Tokenizer
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from rehit.training import FrozenFeatures, TokenDataset, build_dataset, grad_cache_backward
from rehit.training.dataset.order import shuffled

SEQ_LEN = 8


def train(batches_of_epoch, wrap):
    torch.manual_seed(0)
    lower = wrap(nn.Sequential(nn.Embedding(400, 8), nn.Linear(8, 8)).requires_grad_(False).eval())
    model = DistributedDataParallel(nn.Sequential(lower, nn.Dropout(0.1), nn.Linear(8, 400)).train())
    optimiser, losses = torch.optim.SGD(model.parameters(), 0.5), []
    for epoch in range(2):
        for ids in batches_of_epoch(epoch):
            loss = nn.functional.cross_entropy(model(ids)[:, :-1].transpose(1, 2), ids[:, 1:])
            loss.backward(), optimiser.step(), optimiser.zero_grad()
            losses.append(loss.item())
    return losses, getattr(lower, "misses", None)


def contrastive_gradients():
    def loss_of(queries, passages):
        return nn.functional.cross_entropy(queries @ passages.T, torch.arange(len(queries)))

    model = DistributedDataParallel(nn.Linear(4, 4))
    torch.manual_seed(dist.get_rank())
    queries, passages = torch.randn(2, 6, 4)
    loss_of(*model(torch.cat([queries, passages])).chunk(2)).backward()
    whole = model.module.weight.grad.flatten().tolist()
    model.zero_grad()
    grad_cache_backward(loss_of, (model, queries), (model, passages), chunk_size=4)
    return whole, model.module.weight.grad.flatten().tolist()


def main(folder, tokenizer_file, rank):
    report = build_dataset(folder / "a.txt", tokenizer_file, folder / "out")
    data = TokenDataset(folder / "out", SEQ_LEN, shuffle=True)
    dist.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=2)
    tokenizer = Tokenizer.from_file(tokenizer_file)
    flat = [
        token for line in (folder / "a.txt").read_text().splitlines() for token in tokenizer.encode(line).ids
    ]
    rows = torch.tensor(flat[: len(flat) // SEQ_LEN * SEQ_LEN]).view(-1, SEQ_LEN)

    def cached_batches(epoch):
        data.set_epoch(epoch)
        return DataLoader(data, 4, generator=torch.Generator())

    def plain_batches(epoch):
        order = shuffled(range(len(rows)), len(rows), 0, epoch)
        return rows[order[: len(rows) // 2 * 2][rank::2]].split(4)

    cached, misses = train(cached_batches, lambda module: FrozenFeatures(module, folder / "store"))
    result = {
        "built": report.shards_built,
        "rows": len(rows),
        "misses": misses,
        "cached": cached,
        "plain": train(plain_batches, lambda module: module)[0],
        "gradients": contrastive_gradients(),
    }
    (folder / f"rank{rank}.json").write_text(json.dumps(result))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
