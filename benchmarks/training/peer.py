"""The same work with datasets: `map CORPUS TOKENIZER PROCESSES` or `load FOLDER PROCESSES MAPPED_FILE...`."""

import json
import sys
from pathlib import Path


def tokenised(corpus: str, tokenizer_folder: str, processes: int):
    sys.modules["torch"] = None  # as in rehit's build, torch is hidden to spare its import
    from datasets import load_dataset
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(tokenizer_folder)
    del sys.modules["torch"]
    files = sorted(map(str, Path(corpus).glob("*.jsonl")))
    return load_dataset("json", data_files=files, split="train").map(
        lambda batch: {"input_ids": tokenizer(batch["text"], return_attention_mask=False)["input_ids"]},
        batched=True,
        num_proc=processes,
        remove_columns=["text"],
    )


def loading_speeds(mapped_files: list[Path], folder: str, processes: int) -> list[dict[str, float]]:
    import numpy as np
    from datasets import Dataset, concatenate_datasets, load_from_disk
    from loading import BATCH_SIZE, SEQ_LEN, loader_options, tokens_per_second
    from torch.utils.data import BatchSampler, DataLoader

    documents = concatenate_datasets([Dataset.from_file(str(file)) for file in mapped_files])
    flat = np.concatenate([chunk.flatten().to_numpy() for chunk in documents.data["input_ids"].chunks])
    Dataset.from_dict(
        {"input_ids": flat[: len(flat) // SEQ_LEN * SEQ_LEN].reshape(-1, SEQ_LEN)}
    ).save_to_disk(folder)
    packed = load_from_disk(folder).shuffle(seed=0)

    def speeds(workers: int) -> dict[str, float]:
        found, options = {}, loader_options(workers)
        whole = BatchSampler(range(len(packed)), BATCH_SIZE, drop_last=False)
        for kind in ("torch", "numpy"):
            data = packed.with_format(kind)
            for way, loader in (
                ("rows", DataLoader(data, BATCH_SIZE, **options)),
                ("batches", DataLoader(data, None, sampler=whole, **options)),
            ):
                found[f"{kind} {way}"] = tokens_per_second(loader, lambda batch: batch["input_ids"])
        return found

    return [speeds(0), speeds(processes)]


if __name__ == "__main__":
    if sys.argv[1] == "map":
        data = tokenised(sys.argv[2], sys.argv[3], int(sys.argv[4]))
        print(json.dumps({"documents": len(data), "files": [each["filename"] for each in data.cache_files]}))
    else:
        print(json.dumps(loading_speeds(list(map(Path, sys.argv[4:])), sys.argv[2], int(sys.argv[3]))))
