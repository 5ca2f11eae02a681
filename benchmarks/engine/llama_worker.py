"""Runs in llama.cpp's own environment. Each line of input names a function here and its arguments."""

import ctypes
import json
import sys
import time
from functools import cache
from pathlib import Path

import gguf
import llama_cpp as llama
import numpy as np
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

THREADS = int(sys.argv[1])


def convert(folder, half_path):
    """A Llama checkpoint in bfloat16 as a GGUF file. It has no tokenizer: the benchmark sends token ids."""
    config = json.loads((Path(folder) / "config.json").read_text())
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(half_path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in _tensors(Path(folder) / "model.safetensors"):
        if count := heads.get(name.split(".")[-2]):  # llama.cpp rotates neighbouring channels
            tensor = tensor.reshape(count, 2, -1, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
        stored = tensor.astype(np.float16 if tensor.ndim == 2 else np.float32)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantise(half_path, q8_path):
    parameters = llama.llama_model_quantize_default_params()
    parameters.ftype = llama.LLAMA_FTYPE_MOSTLY_Q8_0
    assert not llama.llama_model_quantize(half_path.encode(), q8_path.encode(), ctypes.byref(parameters))


def _tensors(path):
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    for name, place in json.loads(data[8:start]).items():
        if name != "__metadata__":
            assert place["dtype"] == "BF16"
            first, last = place["data_offsets"]
            bits = np.frombuffer(data, np.uint16, (last - first) // 2, start + first)
            yield name, (bits.astype(np.uint32) << 16).view(np.float32).reshape(place["shape"])


class Context:
    def __init__(self, path, flash, num_sequences):
        model = _model(path)
        parameters = llama.llama_context_default_params()
        parameters.n_ctx, parameters.n_seq_max = 2304 * num_sequences, num_sequences
        parameters.n_threads = parameters.n_threads_batch = THREADS
        parameters.flash_attn_type = int(flash)
        self.pointer = llama.llama_init_from_model(model, parameters)
        self.memory = llama.llama_get_memory(self.pointer)
        self.vocab_size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
        self.batch = llama.llama_batch_init(2048, 0, 1)
        self.is_filled = False

    def run(self, rows, num_scored):
        """Rows are (token, position, sequence). Returns the logits of the last ones."""
        batch = self.batch
        batch.n_tokens = len(rows)
        for index, (token, position, sequence) in enumerate(rows):
            batch.token[index], batch.pos[index], batch.n_seq_id[index] = token, position, 1
            batch.seq_id[index][0], batch.logits[index] = sequence, index >= len(rows) - num_scored
        assert not llama.llama_decode(self.pointer, batch)
        return np.ctypeslib.as_array(llama.llama_get_logits(self.pointer), (num_scored, self.vocab_size))

    def prefill(self, token_ids, num_scored=1):
        llama.llama_memory_clear(self.memory, False)
        return self.run([(token, position, 0) for position, token in enumerate(token_ids)], num_scored)


@cache
def _model(path):
    return llama.llama_model_load_from_file(path.encode(), llama.llama_model_default_params())


@cache
def _context(path, flash, num_sequences, purpose):
    return Context(path, flash, num_sequences)


def decode(path, flash, prompt, num_sequences, num_steps):
    """Seconds for the steps. Each sequence has its own copy of the prompt's keys and values."""
    context, sequences = _context(path, flash, num_sequences, len(prompt)), range(num_sequences)
    if not context.is_filled:
        context.prefill(prompt)
        for sequence in sequences[1:]:
            llama.llama_memory_seq_cp(context.memory, 0, sequence, -1, -1)
        context.run([(prompt[0], len(prompt), sequence) for sequence in sequences], num_sequences)
        context.is_filled = True
    llama.llama_memory_seq_rm(context.memory, -1, len(prompt), -1)
    token_ids, started = prompt[:num_sequences], time.perf_counter()
    for position in range(len(prompt), len(prompt) + num_steps):
        rows = [(token_ids[sequence], position, sequence) for sequence in sequences]
        token_ids = context.run(rows, num_sequences).argmax(1).tolist()
    return time.perf_counter() - started


def prefill(path, flash, prompt):
    context, started = _context(path, flash, 1, "prefill"), time.perf_counter()
    context.prefill(prompt)
    return time.perf_counter() - started


def generate(path, prompt, max_tokens, end_ids, looks_up):
    """Greedy decoding, with or without llama-cpp-python's prompt look-up. Returns the steps' tokens and seconds."""
    context, look_up = _context(path, True, 1, "prefill"), LlamaPromptLookupDecoding()
    text = [*prompt, int(context.prefill(prompt).argmax())]
    started = time.perf_counter()
    while len(text) < len(prompt) + max_tokens and text[-1] not in end_ids:
        draft = look_up(np.array(text, np.intc)).tolist() if looks_up else []
        rows = [(token, len(text) - 1 + index, 0) for index, token in enumerate([text[-1], *draft])]
        for picked, drafted in zip(
            context.run(rows, len(rows)).argmax(1).tolist(), [*draft, None], strict=True
        ):
            text.append(picked)
            if picked != drafted or picked in end_ids:
                break
        llama.llama_memory_seq_rm(context.memory, 0, len(text) - 1, -1)
    return len(text) - len(prompt) - 1, time.perf_counter() - started


def save_logits(path, token_ids, num_scored, destination):
    np.save(destination, _context(path, True, 1, "prefill").prefill(token_ids, num_scored))


def version():
    return llama.__version__


if __name__ == "__main__":
    llama.llama_backend_init()
    for line in sys.stdin:
        function, *arguments = json.loads(line)
        print(json.dumps(globals()[function](*arguments)), flush=True)
