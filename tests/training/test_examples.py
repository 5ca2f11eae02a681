import re
import runpy
import sys
from pathlib import Path

import pytest

from tests.training.conftest import tiny_decoder

EXAMPLES = Path(__file__).parents[2] / "examples" / "fine_tune"


@pytest.mark.parametrize(
    ("script", "kind", "head", "num_rows"),
    [
        ("supervised", "Llama", "ForCausalLM", 5),
        ("preferences", "Llama", "ForCausalLM", 2),
        ("retriever", "Bert", "Model", 4),
    ],
)
def test_each_way_to_train_learns_and_gives_the_same_losses(
    tokenizer, tmp_path, monkeypatch, capsys, script, kind, head, num_rows
):
    tiny_decoder(kind=kind, head=head).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.delitem(sys.modules, "common", raising=False)
    monkeypatch.setattr(sys, "argv", [script, "--model", str(tmp_path), "--examples", "16", "--epochs", "2"])
    runpy.run_path(str(EXAMPLES / f"{script}.py"), run_name="__main__")
    rows = re.findall(r"(\w.*?) +[\d.]+ s .* MB +([\d.]+) ([\d.]+)", capsys.readouterr().out)
    losses = {name: [float(first), float(last)] for name, first, last in rows}
    assert len(losses) == num_rows
    truth = losses["no caches"]
    assert truth[1] < truth[0]
    if script == "retriever":
        assert losses.pop("gradient accumulation")[0] < truth[0] - 0.1
    assert all(found == pytest.approx(truth, abs=2e-4) for found in losses.values())
