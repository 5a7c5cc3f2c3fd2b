"""Which server `oscar-kv serve` becomes. Real ones: `tests/engines`."""

import os

import pytest
from typer.testing import CliRunner

from oscar_kv.cli import build_app
from oscar_kv.engines.servers import Server
from oscar_kv.serving.profiles import request_of
from oscar_kv.serving.settings import read_settings


@pytest.mark.parametrize(
    ("installed", "flags", "expected"),
    [
        ("sglang vllm", "", "sglang.launch_server --model-path m --kv-cache-dtype int2"),
        ("sglang vllm", "--engine vLLM -tp 2", "serve m --kv-cache-dtype int2 -tp 2 --host 127.0.0.1"),
        ("vllm", "--host=localhost", "vllm.entrypoints.cli.main serve m --kv-cache-dtype int2 --host=localhost"),
        ("sglang", "--engine vllm", "Run `pip install vllm==0.36.0`."),
        ("vllm", "--engine tgi", "Use one of: sglang, vllm."),
        ("vllm", "--kv_cache_dtype=fp8", "sets --kv-cache-dtype itself. Leave it out."),
    ],
)
def test_the_engine_and_its_flags(monkeypatch, installed, flags, expected):
    started = []
    monkeypatch.setattr(Server, "is_installed", property(lambda server: server.name in installed.split()))
    monkeypatch.setattr(os, "execve", lambda _, command, __: started.append(" ".join(command)))
    result = CliRunner().invoke(build_app(), ["serve", "m", *flags.split()])
    assert (started[0] if started else str(result.exception)).endswith(expected)


def test_a_flag_overrides_both_names_of_its_variable(monkeypatch):
    started = []
    monkeypatch.setattr(Server, "is_installed", True)
    monkeypatch.setattr(os, "execve", lambda _, __, environment: started.append(read_settings(environment)))
    for name in ("OSCAR_KV_SINK", "SGLANG_MIXED_KV_PREFIX_TOKENS", "SGLANG_MIXED_KV_RECENT_TOKENS"):
        monkeypatch.setenv(name, "32")
    CliRunner().invoke(build_app(), ["serve", "m", "--sink", "8", "--bits", "3"], catch_exceptions=False)
    assert (started[0].sink, started[0].recent) == (8, 32)
    assert request_of("m", started[0]).calibration.bits == 3


@pytest.mark.parametrize(
    ("content", "expected"),
    [("port: 9", "yaml --host 127.0.0.1"), ("", "yaml --host 127.0.0.1"), ("host: localhost", "yaml"), ("[", "it.")],
)
def test_vllm_listens_on_loopback_unless_its_config_names_a_host(monkeypatch, tmp_path, content, expected):
    (config := tmp_path / "flags.yaml").write_text(content)
    test_the_engine_and_its_flags(monkeypatch, "vllm", f"--config {config}", expected)
