"""`oscar-kv bench model`: decode speed of a whole model in SGLang."""

import dataclasses
import json
import sys
from typing import Annotated

import typer

from oscar_kv.cli.options import JsonOption, ModelArgument
from oscar_kv.cli.serve import PASS_FLAGS_ON, require_server


def register(app: typer.Typer) -> None:
    app.command("model", context_settings=PASS_FLAGS_ON)(bench_model)


def bench_model(
    invocation: typer.Context,
    model: ModelArgument,
    context: Annotated[
        list[int] | None,
        typer.Option(min=1, help="Tokens already in the cache; repeatable. Default: 1,024 and 32,000."),
    ] = None,
    splits: Annotated[
        list[int] | None,
        typer.Option(
            min=1, help="Run BF16 on the Triton backend with this many splits; repeatable. Default: SGLang's backend."
        ),
    ] = None,
    profile: Annotated[str | None, typer.Option(help="A profile to time, in place of a random one.")] = None,
    steps: Annotated[int, typer.Option(min=1, help="Decode steps in each of three timings.")] = 32,
    as_json: JsonOption = False,
) -> None:
    """Decode speed and capacity in SGLang against BF16, on one GPU with random weights. Other flags go to SGLang."""
    require_server("sglang", model, invocation.args)
    from oscar_eval.speed.model import bench_model as measure

    result = measure(
        model,
        contexts=context or (1024, 32000),
        steps=steps,
        splits=splits or (),
        profile=profile,
        flags=invocation.args,
        progress=lambda line: print(line, file=sys.stderr),
    )
    if as_json:
        print(json.dumps(dataclasses.asdict(result), indent=2))
        return
    gain = result.tokens / result.bf16_tokens
    print(f"{result.device}: {result.tokens:,} tokens fit, {gain:.2f}x BF16's {result.bf16_tokens:,}")
    print(f"{'Context':>8}{'Batch':>7}{'ms':>9}{'BF16 batch':>12}{'ms':>9}{'Tokens/s':>10}  BF16 setting")
    for row in result.rows:
        print(
            f"{row.context:>8}{row.batch:>7}{row.milliseconds:>9.2f}{row.bf16_batch:>12}{row.bf16_milliseconds:>9.2f}"
            f"{row.speedup:>9.2f}x  {row.bf16_setting}"
        )
    for row in result.rows:
        if row.best_bf16_speedup and row.best_fp8_speedup:
            print(
                f"{row.batch} x {row.context}, against the fastest attention (estimated): "
                f"{row.best_bf16_speedup:.2f}x BF16, at least {row.best_fp8_speedup:.2f}x FP8"
            )
    print(f"Drift sampling takes at most {result.drift_share:.2%} of decode time.")
