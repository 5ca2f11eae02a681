"""What an operator relies on: readiness, a check of the settings, logs and signals."""

import json
import signal
import sys

import pytest

from tests.support.gateway import is_hit, rehit, wait_for
from tests.support.provider import Scripted

NOWHERE = ("--upstream", "http://127.0.0.1:9")


def test_json_logs_readiness_failure_counts_and_sighup(start_gateway, provider):
    gateway = start_gateway("--upstream", provider.url, "--verbose", "--log-format", "json")
    assert gateway.client.get("/rehit/ready").json() == {"status": "ready"}
    gateway.ask("my secret")
    gateway.process.send_signal(signal.SIGHUP)
    assert is_hit(gateway.ask("my secret"))
    provider.script.extend([Scripted({"error": {}}, 502)] * 10)
    assert {gateway.ask(f"B{number}").status_code for number in range(10)} == {502}
    wait_for(lambda: 'rehit_upstream_failures_total{status="502"} 10' in gateway.admin("metrics").text)
    assert gateway.stop() == 0

    lines = [json.loads(line) for line in gateway.log.splitlines()]
    assert all({"time", "level", "message"} <= line.keys() for line in lines)
    outcomes = [(line["status"], line["outcome"]) for line in lines if line["message"] == "request"]
    assert outcomes == [(200, "miss stored absent"), (200, "hit exact"), *[(502, "miss absent")] * 10]
    assert 1 <= sum("gave 502" in line["message"] for line in lines) < 5
    assert "my secret" not in gateway.log and "sk-one" not in gateway.log


def test_check_passes_beside_a_gateway_that_has_the_port_and_the_store(gateway, tmp_path):
    port = gateway.url.rpartition(":")[2]
    result = rehit(tmp_path, "serve", "--check", *NOWHERE, "--port", port, "--store", gateway.store)
    assert (result.returncode, "valid" in result.stdout) == (0, True)


@pytest.mark.parametrize(
    ("flags", "config", "named"),
    [
        (("--client-keys", "env:UNSET"), "", "UNSET"),
        (("--record", "missing/log.jsonl"), "", "missing"),
        (("--judge", "absent:judge"), "", "absent"),
        ((), "[[exclude]]\npattern = '('", "exclude.pattern"),
    ],
)
def test_check_names_what_would_stop_a_start(tmp_path, flags, config, named):
    (tmp_path / "rehit.toml").write_text(config)
    result = rehit(tmp_path, "serve", "--check", *NOWHERE, "--store", "memory", *flags)
    assert (result.returncode, named in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("flags", "module", "extra"),
    [
        (("--semantic",), "numpy", "semantic"),
        (("--model", "any"), "numpy", "engine"),
        (("--upstream-key", "aws"), "botocore", "aws"),
    ],
)
def test_check_names_a_missing_extra(tmp_path, flags, module, extra):
    code = f"import sys; sys.modules[{module!r}] = None; from rehit.cli.main import main; main()"
    arguments = ("serve", "--check", *NOWHERE, "--store", "memory", *flags)
    result = rehit(tmp_path, *arguments, command=(sys.executable, "-c", code))
    assert (result.returncode, f"'{extra}' extra" in result.stderr) == (1, True)
