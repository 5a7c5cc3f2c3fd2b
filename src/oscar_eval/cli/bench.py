"""`oscar-kv bench`: speed on this machine."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from oscar_eval.arguments import require_packages
from oscar_eval.cli import bench_cache, bench_serve
from oscar_eval.cli.report import Columns, report
from oscar_kv import methods
from oscar_kv.cli.options import JsonOption
from oscar_kv.errors import OscarError
from oscar_kv.printing import say

Method = Annotated[str, typer.Option(help="refined or paper.")]
Device = Annotated[str, typer.Option(help="cuda, cpu, or auto: the GPU if there is one.")]
Plot = Annotated[Path | None, typer.Option(help="Also draw the rows in this .png, .svg or .pdf file.")]

_OURS = {"Case": "{case}", "µs": "{microseconds:,.1f}", "Speed": "{speedup:.2f}×"}
_GPU = _OURS | {"BF16 µs": "{bf16_microseconds:,.1f}", "FP8 µs": "{fp8_microseconds:,.1f}"}
_CPU = _OURS | {"Native µs": "{stock_microseconds:,.1f}", "Against attention alone": "{attention_speedup:.2f}×"}
_DECODE = _GPU | {"GB/s (ceiling)": "{gb_per_second:,.0f} ({ceiling_gb_per_second:,.0f})"}
_PREFILL = _GPU | {"TFLOP/s": "{tflops:.0f}", "Scratch bytes": "{scratch_bytes:,}"}


def attention(
    method: Method = "refined", as_json: JsonOption = False, plot: Plot = None, device: Device = "auto"
) -> None:
    """Time a whole decode step of one layer beside the fastest BF16 attention, or on a CPU transformers' cache."""
    import torch

    from oscar_eval.speed import attention, attention_cpu

    if device not in ("auto", "cpu", "cuda"):
        raise OscarError(f"There is no device {device!r} to measure. Use auto, cpu or cuda.")
    on_cpu = device == "cpu" or (device == "auto" and not torch.cuda.is_available())
    own, columns = (attention_cpu, _CPU) if on_cpu else (attention, _DECODE)
    _run("One layer's decode step", own.measure, own.CASES, method, columns, as_json, plot)


def extend(method: Method = "refined", as_json: JsonOption = False, plot: Plot = None) -> None:
    """Time drafts, turns and chunks on a cached prefix in one layer, beside the fastest BF16 attention."""
    from oscar_eval.speed.extend import CASES, measure

    _run("New tokens on a cached prefix, in one layer", measure, CASES, method, _PREFILL, as_json, plot)


def prefill(method: Method = "refined", as_json: JsonOption = False, plot: Plot = None) -> None:
    """Time chunked prefill of one layer, write included, beside the fastest BF16 attention."""
    from oscar_eval.speed.extend import PROMPTS, measure

    _run("One layer's prefill", measure, PROMPTS, method, _PREFILL, as_json, plot)


def _run(
    title: str,
    measure: Callable[[Any, str], dict[str, Any] | None],
    cases: Sequence[Any],
    method: str,
    columns: Columns,
    as_json: bool,
    picture: Path | None,
) -> None:
    import torch

    from oscar_eval.speed import plot, timing

    if method not in methods.CALIBRATED:
        raise OscarError(f"The speed benchmarks have no method {method!r}. Use refined or paper.")
    if picture:
        if picture.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise OscarError(f"Cannot tell the picture format of {picture}. End its name in .png, .svg or .pdf.")
        require_packages("--plot", "matplotlib")
    if columns is not _CPU:
        timing.require_gpu()
    torch.manual_seed(0)
    rows = []
    for case in (case for case in cases if methods.traits(method).by_head or not case.is_latent):  # `paper` has no MLA
        rows += [row] if (row := measure(case, method)) else []
        say(f"{case.name}: {'measured' if row else 'left out, too large for the free GPU memory'}")
    if not rows:
        raise OscarError("No case fits the free GPU memory. Stop other programs on the GPU.")
    report(rows, as_json, f"{title}, {rows[0]['card']}", columns, rows)
    if picture:
        plot.save(rows, title, picture)


def register(app: typer.Typer) -> None:
    group = typer.Typer(no_args_is_help=True, help="Measure speed against 16-bit and FP8 caches on this machine.")
    bench_serve.register(group)
    for command in (attention, extend, prefill, bench_cache.cache, bench_cache.generate):
        group.command()(command)
    app.add_typer(group, name="bench")
