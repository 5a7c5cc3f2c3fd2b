"""The `oscar-kv` command. Each module here parses arguments and prints; it imports its machinery when it runs."""

import importlib
import sys

import typer

from oscar_kv.errors import OscarError

# Each module has `register(app)`, which adds its command or group of commands.
_COMMANDS = ("generate", "calibrate", "serve", "check", "eval", "bench", "plan", "profile", "zoo")


def build_app() -> typer.Typer:
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    app.callback(help="A 2-bit KV cache for language models.")(lambda: None)
    for name in _COMMANDS:
        importlib.import_module(f"{__name__}.{name}").register(app)
    return app


def main() -> None:
    try:
        build_app()(prog_name="oscar-kv")
    except OscarError as error:
        print("oscar-kv:", " ".join(str(error).split()), file=sys.stderr)
        sys.exit(1)
