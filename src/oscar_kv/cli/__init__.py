"""The `oscar-kv` command. Each module here parses arguments and prints; it imports its machinery when it runs."""

import importlib
import sys
from typing import Annotated

import typer

from oscar_kv import __version__
from oscar_kv.errors import OscarError
from oscar_kv.printing import say

# Each module has `register(app)`, which adds its command or group of commands.
_COMMANDS = ("generate", "calibrate", "serve", "replay", "check", "eval", "bench", "plan", "profile", "zoo")
_IN_OSCAR_EVAL = ("replay", "check", "eval", "bench")


def _show_version(asked: bool) -> None:
    if asked:
        print("oscar-kv", __version__)
        raise typer.Exit


def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """A 2-bit KV cache for language models."""


def build_app(only: str | None = None) -> typer.Typer:
    """With all commands, or `only` that one, so that `serve` never imports `oscar_eval`."""
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    app.callback()(_options)
    for name in [only] if only in _COMMANDS else _COMMANDS:
        package = "oscar_eval" if name in _IN_OSCAR_EVAL else "oscar_kv"
        importlib.import_module(f"{package}.cli.{name}").register(app)
    return app


def main() -> None:
    try:
        build_app(*sys.argv[1:2])(prog_name="oscar-kv")
    except OscarError as error:
        say(f"oscar-kv: {error}")
        sys.exit(1)
