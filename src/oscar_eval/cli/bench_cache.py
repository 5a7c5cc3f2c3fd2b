"""`oscar-kv bench cache` and `oscar-kv bench generate`: the cache in transformers, on a CPU or a GPU."""

from typing import Annotated

import typer

from oscar_eval.cli.report import report
from oscar_kv.cli import options
from oscar_kv.errors import OscarError

Context = Annotated[int, typer.Option(min=1, max=2**21, help="Tokens of the prompt.")]

_CACHE = {
    "Reading s": "{read_seconds:,.2f}",
    "Loading s": "{load_seconds:,.3f}",
    "Speed": "{speedup:,.0f}×",
    "Saving s": "{save_seconds:,.3f}",
    "File bytes": "{file_bytes:,}",
    "Cache bytes": "{cache_bytes:,}",
    "Forks": "{forks} add {fork_bytes:,} bytes",
    "Their windows": "{window_bytes:,}",
}
_GENERATE = {
    "Cache": "{cache}",
    "Prompt s": "{prefill_seconds:,.1f}",
    "Tokens a second": "{tokens_per_second:,.1f}",
    "Cache bytes": "{cache_bytes:,}",
    "Peak process bytes": "{peak_process_bytes:,}",
    "Peak GPU bytes": "{peak_gpu_bytes:,}",
}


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
    report(row, as_json, f"{model} at {context:,} tokens, {row['hardware']}", _CACHE, [row])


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

    from oscar_eval.speed.generate import Job, run

    rows = run(Job(model, shapes, layers, profile, device, context, new_tokens))
    report(rows, as_json, f"{model or shapes} at {context:,} tokens, {rows[0]['hardware']}", _GENERATE, rows)
