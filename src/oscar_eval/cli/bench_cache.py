"""`oscar-kv bench cache` and `oscar-kv bench generate`: the cache in transformers, on a CPU or a GPU."""

import json
from typing import Annotated

import typer

from oscar_kv.cli import options
from oscar_kv.errors import OscarError

Context = Annotated[int, typer.Option(min=1, max=2**21, help="Tokens of the prompt.")]


def register(group: typer.Typer) -> None:
    group.command()(cache)
    group.command()(generate)


def cache(
    model: options.ModelArgument,
    context: Context = 8192,
    profile: options.ProfileOption = None,
    device: options.DeviceOption = "auto",
    as_json: options.JsonOption = False,
) -> None:
    """Time reading a prompt against loading its saved cache, and measure what eight forks add."""
    from oscar_eval.speed.cache import run

    row = run(model, context, profile, device)
    lines = {
        "Reading": f"{row['read_seconds']:,.2f} s for {context:,} tokens on {row['hardware']}",
        "Loading": f"{row['load_seconds']:,.3f} s ({row['speedup']:,.0f}x as fast)",
        "Saving": f"{row['save_seconds']:,.3f} s",
        "File": f"{_mib(row['file_bytes'])} MiB, for a cache of {_mib(row['cache_bytes'])} MiB",
        "Forks": f"{row['forks']} add {_mib(row['fork_bytes'])} MiB; "
        f"their exact windows take {_mib(row['window_bytes'])} MiB",
    }
    print(json.dumps(row, indent=2) if as_json else "\n".join(f"{name:<8} {text}" for name, text in lines.items()))


def generate(
    model: Annotated[str | None, typer.Argument(metavar="[MODEL]", help="A model id or folder.")] = None,
    shapes: Annotated[str | None, typer.Option(help="In place of MODEL, random weights: qwen3-8b or small.")] = None,
    layers: Annotated[int | None, typer.Option(min=1, max=256, help="With --shapes, another number of layers.")] = None,
    context: Context = 8192,
    new_tokens: Annotated[int, typer.Option(min=2, max=2**16, help="Tokens to generate.")] = 256,
    profile: options.ProfileOption = None,
    device: options.DeviceOption = "auto",
    as_json: options.JsonOption = False,
) -> None:
    """Time transformers' generate with the packed cache and with the stock one, and measure their peak memory."""
    if (model is None) == (shapes is None):
        raise OscarError("Give one model: MODEL, or --shapes NAME for random weights.")
    if (layers and model) or (profile and shapes):
        raise OscarError("--layers goes with --shapes, and --profile with MODEL. Leave out the other.")

    from rich.console import Console
    from rich.table import Column, Table

    from oscar_eval.speed.generate import Job, run

    rows = run(Job(model, shapes, layers, profile, device, context, new_tokens))
    if as_json:
        return print(json.dumps(rows, indent=2))
    names = ("Prompt s", "Tokens a second", "Cache MiB", "Peak process MiB", "Peak GPU MiB")
    title = f"{model or shapes} at {context:,} tokens, {rows[0]['hardware']}"
    table = Table("Cache", *(Column(name, justify="right") for name in names), title=title)
    for row in rows:
        sizes = (_mib(row[name]) for name in ("cache_bytes", "peak_process_bytes", "peak_gpu_bytes"))
        table.add_row(row["cache"], f"{row['prefill_seconds']:,.1f}", f"{row['tokens_per_second']:,.1f}", *sizes)
    Console().print(table)


def _mib(count: int | None) -> str:
    return "" if count is None else f"{count / 2**20:,.1f}"
