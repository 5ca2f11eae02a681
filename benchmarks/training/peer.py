"""The same work with datasets: `map CORPUS TOKENIZER PROCESSES` or `load FOLDER PROCESSES MAPPED_FILE...`."""

import json
import sys
from pathlib import Path


def tokenised(corpus: str, tokenizer_folder: str, processes: int):
    from datasets import load_dataset
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(tokenizer_folder)
    files = sorted(map(str, Path(corpus).glob("*.jsonl")))
    return load_dataset("json", data_files=files, split="train").map(
        lambda batch: {"input_ids": tokenizer(batch["text"], return_attention_mask=False)["input_ids"]},
        batched=True,
        num_proc=processes,
        remove_columns=["text"],
    )


def loading_speeds(mapped_files: list[Path], folder: str, processes: int) -> list[float]:
    import numpy as np
    from datasets import Dataset, concatenate_datasets, load_from_disk
    from loading import SEQ_LEN, tokens_per_second

    documents = concatenate_datasets([Dataset.from_file(str(file)) for file in mapped_files])
    flat = np.concatenate([chunk.flatten().to_numpy() for chunk in documents.data["input_ids"].chunks])
    Dataset.from_dict(
        {"input_ids": flat[: len(flat) // SEQ_LEN * SEQ_LEN].reshape(-1, SEQ_LEN)}
    ).save_to_disk(folder)
    packed = load_from_disk(folder).shuffle(seed=0)
    return [
        max(
            tokens_per_second(packed.with_format(kind), workers, lambda batch: batch["input_ids"])
            for kind in ("torch", "numpy")
        )
        for workers in (0, processes)
    ]


if __name__ == "__main__":
    if sys.argv[1] == "map":
        sys.modules["torch"] = None  # as in rehit's build, transformers is spared the import
        data = tokenised(sys.argv[2], sys.argv[3], int(sys.argv[4]))
        print(json.dumps({"documents": len(data), "files": [each["filename"] for each in data.cache_files]}))
    else:
        print(json.dumps(loading_speeds(list(map(Path, sys.argv[4:])), sys.argv[2], int(sys.argv[3]))))
