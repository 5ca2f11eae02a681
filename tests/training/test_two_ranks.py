import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.training.conftest import sentences


def test_cached_and_uncached_runs_give_the_same_losses_on_two_ranks(tokenizer_file, tmp_path):
    (tmp_path / "a.txt").write_text("\n".join(text.replace("\n", "") for text in sentences(40)))
    command = [sys.executable, Path(__file__).with_name("two_ranks.py"), tmp_path, tokenizer_file]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    ranks = [
        subprocess.Popen([*command, str(rank)], env=environment | {"OMP_NUM_THREADS": "1"}) for rank in (0, 1)
    ]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    first, second = (json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in (0, 1))
    assert first["built"] + second["built"] == 1
    assert first["misses"] + second["misses"] < 1.75 * first["rows"]
    assert first["cached"] != second["cached"]
    for result in (first, second):
        assert result["cached"] == pytest.approx(result["plain"], rel=1e-5)
        assert result["gradients"][1] == pytest.approx(first["gradients"][0], abs=1e-5)
