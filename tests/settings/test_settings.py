import argparse
import socket

import pytest

from rehit.cli.common import add_setting_arguments, settings_from
from rehit.core.errors import ConfigError
from rehit.gateway.assembly import check
from rehit.settings.cache import GATEWAY_KEYS, CacheSettings
from rehit.settings.gateway import Settings
from tests.support.gateway import rehit


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(*flags, file=None, **variables):
        if file is not None:
            (tmp_path / "rehit.toml").write_bytes(file if isinstance(file, bytes) else file.encode())
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        parser = argparse.ArgumentParser()
        add_setting_arguments(parser)
        return settings_from(parser.parse_args(flags))

    return load


def test_a_flag_beats_a_variable_which_beats_the_file(load):
    file = "ttl = '1h'\nport = 1\nmax-size = '2MB'\nverbose = true\nupstream = 'openai'"
    settings = load(
        "--ttl", "90s", "--no-verbose", file=file, REHIT_TTL="2h", REHIT_PORT="2", REHIT_SHADOW="yes"
    )
    assert (settings.ttl, settings.port, settings.max_size) == (90, 2, 2_000_000)
    assert (settings.verbose, settings.shadow, settings.upstream) == (False, True, ("openai",))


def test_a_file_saved_on_windows(load):
    settings = load(
        file='# é\r\nTTL = "12H"\r\n\r\n[prices."GPT-x"]\r\ninput = 1\r\ncache-read = 0.1\r\n'.encode(
            "utf-8-sig"
        )
    )
    assert (settings.ttl, settings.prices["GPT-x"].cache_read) == (43_200, 0.1)


@pytest.mark.parametrize(
    ("flags", "given", "message"),
    [
        (("--ttl", "soon"), {}, "--ttl must be a duration"),
        (("--port", "99999"), {}, "--port"),
        (("--routing", "random"), {}, "round-robin"),
        (("--config", "missing.toml"), {}, "missing.toml"),
        ((), {"REHIT_WORKERS": "0"}, "REHIT_WORKERS"),
        ((), {"file": "max_sise = 1"}, "unknown key 'max_sise'; did you mean max_size"),
        ((), {"file": "[[exclude]]\npatern = 'x'"}, "unknown key `patern`"),
        ((), {"file": "[prices]\nm = { input = 'free' }"}, "prices"),
        ((), {"file": "ttl = 1".encode("utf-16")}, "Save it as UTF-8"),
        ((), {"file": "ttl = 1h\n"}, "not valid TOML.*line 1"),
        ((), {"file": "ttl = " + "[" * 5000}, "nested too deeply"),
    ],
)
def test_a_wrong_setting_is_named(load, flags, given, message):
    with pytest.raises(ConfigError, match=message):
        load(*flags, **given)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ((), "--upstream.*--model"),
        (("--upstream", "openai", "--upstream", "anthropic"), "different providers"),
        (("--upstream", "localhost:8000"), "http://"),
        (("--upstream", "http://127.0.0.1\\v1"), "backslash"),
        (("--upstream", "http://127.0.0.1", "--upstream-key", "canary\nx"), "line break"),
        (
            ("--upstream", "http://127.0.0.1", "--upstream-key", "k", "--upstream-key-header", "a:"),
            "no header",
        ),
        (("--upstream", "http://ann:canary@127.0.0.1"), "no password"),
        (("--upstream", "ann:canary@127.0.0.1:8000"), "no password"),
        (("--upstream", "openai", "--client-keys", ""), "empty"),
        (("--upstream", "openai", "--kv", "int4"), "--kv goes with --model"),
        (("--upstream", "openai", "--store", "memory", "--workers", "2"), "cannot share"),
    ],
)
def test_settings_that_do_not_go_together(load, flags, message):
    with pytest.raises(ConfigError, match=message) as refusal:
        check(load(*flags))
    assert "canary" not in str(refusal.value)


def test_the_library_knows_which_keys_are_the_gateways():
    assert set(Settings.__struct_fields__) - set(CacheSettings.__struct_fields__) == GATEWAY_KEYS


def test_a_taken_port_and_a_mistyped_variable_get_one_line_each(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        url, port = "http://127.0.0.1:9", taken.getsockname()[1]
        result = rehit(tmp_path, "serve", "--upstream", url, "--port", port, env={"REHIT_TLL": "1"})
    mistyped, refused = result.stderr.splitlines()
    assert "did you mean REHIT_TTL" in mistyped and "cannot listen" in refused
    assert result.returncode == 2
