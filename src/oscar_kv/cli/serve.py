"""`oscar-kv serve`: SGLang's or vLLM's server with the 2-bit cache."""

import itertools
import os
import sys
from pathlib import Path
from typing import Annotated

import typer
import yaml

from oscar_kv.cli.options import BitsOption, MethodOption, ModelArgument, ProfileOption, WindowBitsOption
from oscar_kv.engines import servers
from oscar_kv.errors import OscarError
from oscar_kv.serving import settings

PASS_FLAGS_ON = {"allow_extra_args": True, "ignore_unknown_options": True}
EngineOption = Annotated[
    str | None, typer.Option(help="sglang or vllm. Default: SGLang, unless only vLLM is installed.")
]


def register(app: typer.Typer) -> None:
    app.command(context_settings=PASS_FLAGS_ON)(serve)


def require_server(engine: str | None, model: str, flags: list[str]) -> servers.Server:
    """Refuse what would otherwise be a slow or a silent failure in the server."""
    server = servers.choose(engine)
    if model.startswith("-"):
        raise OscarError(f"The model must come before {server.title}'s flags, such as {model}. Put it first.")
    for flag in map(servers.flag_name, flags):
        # Both take any unambiguous start of a flag.
        if flag.startswith("--kv-cache-d") or flag in ("--model", "--model-path"):
            raise OscarError(f"This command sets {flag} itself. Leave it out.")
    server.require()
    return server


def serve(
    context: typer.Context,
    model: ModelArgument,
    engine: EngineOption = None,
    profile: ProfileOption = None,
    method: MethodOption = None,
    bits: BitsOption = None,
    sink: Annotated[int | None, typer.Option(min=0, help="First tokens that are also kept exact (64).")] = None,
    recent: Annotated[int | None, typer.Option(min=0, help="Last tokens that are also kept exact (256).")] = None,
    window_bits: WindowBitsOption = None,
) -> None:
    """Start an OpenAI-compatible server with the 2-bit cache. Other flags after MODEL go to SGLang or vLLM."""
    server = require_server(engine, model, context.args)
    chosen = {settings.PROFILE: profile, settings.METHOD: method, settings.BITS: bits}
    chosen |= {settings.SINK: sink, settings.RECENT: recent, settings.WINDOW_BITS: window_bits}
    given = {name: str(value) for name, value in chosen.items() if value is not None}
    overridden = {settings.ORIGINAL_NAMES.get(name) for name in given}
    environment = {name: value for name, value in os.environ.items() if name not in overridden} | given
    settings.read_settings(environment)
    if "--device=cpu" in context.args or ("--device", "cpu") in itertools.pairwise(context.args):
        environment["CUDA_VISIBLE_DEVICES"] = ""  # SGLang picks its kernels by what it sees, whatever the flag says
    launcher = [sys.executable, "-W", "ignore:'python -m sglang.launch_server'", "-m", *server.launcher]
    flags = ["--kv-cache-dtype", settings.DTYPE, *context.args]
    if server is servers.VLLM and not _names_a_host(flags):
        flags += ["--host", "127.0.0.1"]  # as SGLang does by itself; vLLM would listen to the whole network
    # The engine takes this process over, so that signals and the exit status are its own.
    os.execve(sys.executable, [*launcher, model, *flags], environment)


def _names_a_host(flags: list[str]) -> bool:
    """Whether vLLM's flags or its --config file do. A --host that we add would override the file's."""
    path = dict(itertools.pairwise(flags)).get("--config")
    try:
        options = dict(yaml.safe_load(Path(path).read_bytes()) or {}) if path else {}
    except (OSError, TypeError, ValueError, yaml.YAMLError):
        raise OscarError(f"--config {path} is not a readable YAML file of vLLM's flags. Check it.") from None
    return bool(options.get("host")) or "--host" in map(servers.flag_name, flags)
