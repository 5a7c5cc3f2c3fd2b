"""`oscar-kv serve`: SGLang's server with the 2-bit cache."""

import importlib.util
import itertools
import os
import sys
from typing import Annotated

import typer

from oscar_kv.cli.options import MethodOption, ModelArgument, ProfileOption
from oscar_kv.engines.sglang.support import SGLANG_VERSION
from oscar_kv.errors import OscarError
from oscar_kv.serving import settings

PASS_FLAGS_ON = {"allow_extra_args": True, "ignore_unknown_options": True}


def register(app: typer.Typer) -> None:
    app.command(context_settings=PASS_FLAGS_ON)(serve)


def require_sglang(model: str, flags: list[str]) -> None:
    """Refuse what would otherwise be a slow or a silent failure in SGLang."""
    if model.startswith("-"):
        raise OscarError(f"The model must come before SGLang's flags, such as {model}. Put it first.")
    for flag in flags:
        # SGLang takes any unambiguous start of a flag.
        if flag.startswith("--kv-cache-d") or flag.split("=")[0] in ("--model", "--model-path"):
            raise OscarError(f"This command sets {flag.split('=')[0]} itself. Leave it out.")
    if importlib.util.find_spec("sglang") is None:
        raise OscarError(f"SGLang is not installed beside oscar-kv. Run `pip install sglang=={SGLANG_VERSION}`.")


def serve(
    context: typer.Context,
    model: ModelArgument,
    profile: ProfileOption = None,
    method: MethodOption = None,
    sink: Annotated[int | None, typer.Option(min=0, help="First tokens that are also kept exact (64).")] = None,
    recent: Annotated[int | None, typer.Option(min=0, help="Last tokens that are also kept exact (256).")] = None,
) -> None:
    """Start SGLang's OpenAI-compatible server with the 2-bit cache. Other flags after MODEL go to SGLang."""
    require_sglang(model, context.args)
    chosen = {settings.PROFILE: profile, settings.METHOD: method, settings.SINK: sink, settings.RECENT: recent}
    environment = os.environ | {name: str(value) for name, value in chosen.items() if value is not None}
    settings.read_settings(environment)
    if "--device=cpu" in context.args or ("--device", "cpu") in itertools.pairwise(context.args):
        environment["CUDA_VISIBLE_DEVICES"] = ""  # SGLang picks its kernels by what it sees, whatever the flag says
    launcher = [sys.executable, "-W", "ignore:'python -m sglang.launch_server'", "-m", "sglang.launch_server"]
    # SGLang takes this process over, so that signals and the exit status are its own.
    os.execve(
        sys.executable,
        [*launcher, "--model-path", model, "--kv-cache-dtype", settings.DTYPE, *context.args],
        environment,
    )
