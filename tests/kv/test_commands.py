"""`rehit kv`, run as a user would on a tiny model's folder."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from rehit.cli.main import main
from rehit.engine import Engine
from rehit.kv import compress
from rehit.kv.compression.decoder import Decoder
from rehit.kv.fitting import conversion, corpus
from tests.kv import tiny
from tests.kv.tiny import assert_close, full_bytes, text_ids


@pytest.fixture
def kv(tmp_path, monkeypatch, capsys):
    """Runs in a folder with the models `llama` and `gpt2`, and `text.txt` saved as Windows would."""
    monkeypatch.chdir(tmp_path)
    for kind in ("llama", "gpt2"):
        tiny.model(kind).save_pretrained(kind)
        tiny.tokenizer().save_pretrained(kind)
    (tmp_path / "text.txt").write_text((tiny.PROSE + tiny.CODE) * 60, encoding="utf-16", newline="\r\n")

    def run(line, fails=False):
        capsys.readouterr()
        if fails:
            with pytest.raises(SystemExit) as stop:
                main(["kv", *line.split()])
            assert stop.value.code in (1, 2)
            return capsys.readouterr().err
        main(["kv", *line.split()])
        printed = capsys.readouterr().out
        return json.loads(printed) if "--json" in line else printed

    return run


def test_eval_measures_what_calibrate_and_finetune_prepared(kv, tmp_path):
    assert kv("calibrate llama --text text.txt --tokens 1024 --json")["tokens"] == 1024
    assert len(kv("finetune llama --out a/b --steps 2 --tokens 64 --window 8 --json")["losses"]) == 2
    report = kv("eval llama --methods snapkv aqua --keep 0.25 1 --adapter a/b --samples 1 --json")
    rows = {(row["method"], row["keep"]): row for row in report["results"]}
    full, same, small = rows["full", None], rows["snapkv", 1], rows["snapkv", 0.25]
    assert full["bytes_per_token"] == full_bytes(tiny.model(), 1) == 4 * small["bytes_per_token"]
    assert same["kl"] == 0 < small["kl"]
    assert same["perplexity"] == full["perplexity"] != small["perplexity"]
    assert small["facts_seen"] == small["facts_later"] == {"right": 0, "tried": 6}
    assert rows["aqua", None]["shared_bytes"] > 0
    assert rows["anchor, fine-tuned", None]["code_loss"] != full["code_loss"]
    assert (tmp_path / "kv-eval.png").read_bytes().startswith(b"\x89PNG")


def test_eval_prints_a_table(kv):
    printed = kv("eval gpt2 --methods int4 --samples 1 --text text.txt --code text.txt --plot p.svg")
    assert "Perplexity" in printed
    assert [line.split()[0] for line in printed.splitlines()[-2:]] == ["full", "int4"]


@pytest.mark.parametrize("method", ["snapkv", "int8", "int4", "aqua", "streaming+int4", "kvzip"])
@pytest.mark.filterwarnings("ignore:No predictors")
def test_a_plan_agrees_with_the_memory_really_held(kv, method):
    full, plan = kv(f"plan llama --memory 10MB --context 400 --dtype float32 --method {method} --json")[
        "plans"
    ]
    with compress(tiny.model(), method, keep=plan["keep"]) as block:
        tiny.model()(text_ids(400))
    assert plan["bytes_per_user"] == pytest.approx(block.nbytes - plan["shared_bytes"], rel=0.02)
    assert full["users"] == 10_000_000 // full_bytes(tiny.model(), 400) < plan["users"]


@pytest.mark.parametrize(
    ("fields", "per_token"),
    [
        ({"n_layer": 12, "n_head": 12, "n_embd": 768}, 36_864),
        ({"n_layer": 12, "n_head": 12, "n_embd": 768, "multi_query": True}, 3072),
        (
            {
                "text_config": {
                    "num_hidden_layers": 30,
                    "num_attention_heads": 9,
                    "num_key_value_heads": 3,
                    "head_dim": 64,
                }
            },
            23_040,
        ),
        ({"model_type": "mistral", "n_layer": 2, "n_head": 1, "n_embd": 8, "sliding_window": 250}, 16),
        ({"text_config": {"model_type": "gemma3_text", "n_layer": 1, "n_head": 16, "n_embd": 3840}}, 16_384),
        ({"n_layer": 1, "n_head": 128, "n_head_kv": 8, "n_embd": 8192}, 2048),
        ({"n_layer": 1, "n_head": 32, "n_embd": 2048, "kv_channels": 128}, 16_384),
    ],
)
def test_a_plan_needs_only_the_configuration(kv, tmp_path, fields, per_token):
    (tmp_path / "config.json").write_text(json.dumps(fields), encoding="utf-8-sig")
    assert kv("plan . --memory 1GB --context 1000 --json")["plans"][0]["bytes_per_token"] == per_token
    assert f"{per_token:,}" in kv("plan config.json --memory 1GB --context 1000")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "not JSON"),
        ("[]", "JSON object"),
        ("{}", "no num_hidden_layers"),
        ('{"n_layer": "2"}', "n_layer must be a whole number"),
        ('{"kv_lora_rank": 512}', "not plain keys and values"),
        ('{"block_types": ["recurrent", "attention"]}', "not plain keys and values"),
        ('{"model_type": "bert", "n_layer": 1, "n_head": 1, "n_embd": 8}', "is an encoder"),
        ('{"n_layer": 1, "n_head": 1, "n_embd": 8, "layer_types": ["linear_attention"]}', "layer_types"),
    ],
)
def test_a_configuration_that_cannot_be_planned_is_refused(kv, tmp_path, content, message):
    (tmp_path / "config.json").write_text(content)
    assert message in kv("plan . --memory 1GB", fails=True)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_convert_saves_a_model_with_a_smaller_cache_that_training_improved(kv, kind):
    report = kv(f"convert {kind} --kv-heads 1 --out new --text text.txt --steps 8 --tokens 64 --json")
    assert report["perplexity"]["after"] < report["perplexity"]["pooled"] != report["perplexity"]["before"]
    converted = AutoModelForCausalLM.from_pretrained("new")
    assert (
        full_bytes(converted, 1) == report["bytes_per_token"]["after"] < report["bytes_per_token"]["before"]
    )


def test_a_converted_model_keeps_its_precision_and_runs_in_the_engine(kv):
    kv("convert llama --kv-heads 1 --out new --text text.txt --steps 1 --tokens 64 --dtype bfloat16")
    converted, ids = AutoModelForCausalLM.from_pretrained("new"), text_ids(20)
    assert converted.dtype == torch.bfloat16
    with Engine("new") as engine:
        token_ids = engine.generate(ids[0].tolist(), max_tokens=3).token_ids
    assert list(token_ids) == converted.float().generate(ids, max_new_tokens=3)[0, 20:].tolist()


@pytest.mark.filterwarnings("default:The new model")
def test_converting_gpt2_says_what_cannot_run_the_result(kv):
    assert "engine and rehit.kv.compress do not" in kv(
        "convert gpt2 --kv-heads 1 --out new --tokens 900", fails=True
    )


@pytest.mark.filterwarnings("default:This processor")
def test_where_16_bits_are_slow_fitting_takes_32_and_eval_says_so(kv, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    tiny.new_model().bfloat16().save_pretrained("llama")
    line = "finetune llama --out a --code text.txt --steps 1 --tokens 64 --window 8 --json"
    assert kv(line) == kv(f"{line} --dtype float32") != kv(f"{line} --dtype bfloat16")
    assert "--dtype float32 is" in kv("eval llama --tokens 9000", fails=True)


def test_a_folder_gives_the_users_own_files(tmp_path):
    for name in ("b.py", "A.PY", "._b.py", "c.txt", "d/e.py", ".venv/f.py", "env/site-packages/g.py"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    assert list(corpus.read_documents([tmp_path], ".py")) == ["A.PY", "b.py", "d/e.py"]


def test_weights_that_were_cut_short_are_refused(kv, tmp_path):
    weights = tmp_path / "llama" / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    assert "Cannot load the model" in kv("calibrate llama", fails=True)


@pytest.mark.parametrize(("kind", "group"), [("qwen2", 2), ("gpt2", 4)])
def test_pooling_adjacent_heads_that_are_equal_changes_nothing(kind, group):
    model = tiny.new_model(kind, **({} if kind == "gpt2" else {"num_key_value_heads": 4}))
    for name, weight in model.named_parameters():
        if "c_attn" in name or "k_proj" in name or "v_proj" in name:
            rows = weight.normal_(0, 0.1).t()[64:] if kind == "gpt2" else weight.normal_(0, 0.1)
            heads = rows.unflatten(0, (-1, group, 16 if kind == "gpt2" else 32))
            heads[:] = heads[:, :1].clone()
    with torch.no_grad():
        pooled = conversion.pool_heads(Decoder(model), 4 // group)
        assert_close(pooled(text_ids(30)).logits, model(text_ids(30)).logits)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("eval llama --methods zip", "The methods are"),
        ("eval llama --keep 30", "(0, 1]"),
        ("eval llama --tokens 9000", "room for --tokens 352"),
        ("eval llama --plot out.bmp", ".png"),
        ("eval llama --text missing.txt", "missing.txt"),
        ("calibrate llama --tokens 1024 --text text.txt missing.txt", "missing.txt"),
        ("eval llama --code gpt2", "holds no *.py"),
        ("eval .", "Cannot load the model"),
        ("calibrate llama --text llama/generation_config.json", "too few for one sample"),
        ("calibrate llama --device nowhere", "Cannot use the device"),
        ("finetune llama --out gpt2", "it is a folder"),
        ("finetune llama --out a --steps 0", "at least 1"),
        ("finetune llama --out a --whole-layers 4 --steps 1", "from 0 to 3"),
        ("convert llama --kv-heads 2 --out new", "Choose 1"),
        ("convert gpt2 --kv-heads 2 --out new", "no grouped form of GPT-2"),
        ("convert llama --kv-heads 1 --out gpt2", "exists already"),
        ("plan llama --memory lots", "must be a size"),
        ("plan llama --memory 1GB --context 513", "512 tokens at most"),
        ("plan llama --memory 1GB --method zip", "The methods are"),
    ],
)
def test_bad_arguments_name_the_cause(kv, line, message):
    assert message in kv(line, fails=True)
