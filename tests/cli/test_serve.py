"""Which server `oscar-kv serve` becomes. Real ones: `tests/engines`."""

import os

import pytest
from typer.testing import CliRunner

from oscar_kv.cli import build_app
from oscar_kv.engines.servers import Server


@pytest.mark.parametrize(
    ("installed", "flags", "expected"),
    [
        ("sglang vllm", "", "sglang.launch_server --model-path m --kv-cache-dtype int2"),
        ("sglang vllm", "--engine vLLM -tp 2", "serve m --kv-cache-dtype int2 -tp 2 --host 127.0.0.1"),
        ("vllm", "--host=localhost", "vllm.entrypoints.cli.main serve m --kv-cache-dtype int2 --host=localhost"),
        ("sglang", "--engine vllm", "Run `pip install vllm==0.35.0`."),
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
