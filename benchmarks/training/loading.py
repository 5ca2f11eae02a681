"""Times shuffled batches through a DataLoader. Both environments run this file, so it imports late."""

import json
import sys
import time

SEQ_LEN, BATCH_SIZE, SECONDS = 1024, 32, 1.5


def tokens_per_second(data, workers: int, ids_of=lambda batch: batch) -> float:
    from torch.utils.data import DataLoader

    loader = DataLoader(data, BATCH_SIZE, num_workers=workers, persistent_workers=workers > 0)
    next(iter(loader))
    started, tokens = time.perf_counter(), 0
    while True:
        for batch in loader:
            tokens += ids_of(batch).numel()
            if (seconds := time.perf_counter() - started) > SECONDS:
                return tokens / seconds


if __name__ == "__main__":
    from rehit.training import TokenDataset

    dataset = TokenDataset(sys.argv[1], SEQ_LEN, shuffle=True)
    print(json.dumps([tokens_per_second(dataset, workers) for workers in (0, int(sys.argv[2]))]))
