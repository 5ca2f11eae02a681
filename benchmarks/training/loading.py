"""Times shuffled batches through a DataLoader. Both environments run this file, so it imports late."""

import json
import sys
import time

SEQ_LEN, BATCH_SIZE, SECONDS = 1024, 32, 1.0


def loader_options(workers: int) -> dict:
    return {"num_workers": workers, "persistent_workers": workers > 0}


def tokens_per_second(loader, ids_of=lambda batch: batch) -> float:
    next(iter(loader))
    started, tokens = time.perf_counter(), 0
    while True:
        for batch in loader:
            tokens += ids_of(batch).numel()
            if (seconds := time.perf_counter() - started) > SECONDS:
                return tokens / seconds


if __name__ == "__main__":
    from torch.utils.data import DataLoader

    from rehit.training import TokenDataset

    data = TokenDataset(sys.argv[1], SEQ_LEN, shuffle=True)
    speeds = [
        [
            tokens_per_second(make(data, BATCH_SIZE, **loader_options(workers)))
            for make in (TokenDataset.loader, DataLoader)
        ]
        for workers in (0, int(sys.argv[2]))
    ]
    print(json.dumps(speeds))
