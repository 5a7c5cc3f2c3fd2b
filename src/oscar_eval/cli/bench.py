"""`oscar-kv bench`: speed on this machine."""

import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from oscar_eval.cli import bench_cache, bench_model, bench_serve
from oscar_kv.cli.options import JsonOption
from oscar_kv.errors import OscarError

Row = dict[str, Any]
Method = Annotated[str, typer.Option(help="refined or paper.")]
Device = Annotated[str, typer.Option(help="cuda, cpu, or auto: the GPU if there is one.")]
Plot = Annotated[Path | None, typer.Option(help="Also draw the rows in this .png, .svg or .pdf file.")]

_TIMES: dict[str, Callable[[Row], str]] = {
    "µs": lambda row: f"{row['microseconds']:,.1f}",
    "BF16 µs": lambda row: f"{row['bf16_microseconds']:,.1f}",
    "Speed": lambda row: f"{row['speedup']:.2f}×",
}
_FP8: dict[str, Callable[[Row], str]] = {
    "Against FP8's bound": lambda row: f"{row['fp8_bound_microseconds'] / row['microseconds']:.2f}×"
}
_CPU_TIMES: dict[str, Callable[[Row], str]] = {
    "µs": lambda row: f"{row['microseconds']:,.0f}",
    "Stock µs": lambda row: f"{row['stock_microseconds']:,.0f}",
    "Speed": lambda row: f"{row['speedup']:.2f}×",
    "Against attention alone": lambda row: f"{row['attention_speedup']:.2f}×",
}


def attention(
    method: Method = "refined", as_json: JsonOption = False, plot: Plot = None, device: Device = "auto"
) -> None:
    """Time a whole decode step of one layer beside the fastest BF16 attention, or on a CPU the stock cache."""
    import torch

    from oscar_eval.speed.attention import run

    if device not in ("auto", "cpu", "cuda"):
        raise OscarError(f"There is no device {device!r} to measure. Use auto, cpu or cuda.")
    if device == "cpu" or (device == "auto" and not torch.cuda.is_available()):
        from oscar_eval.speed import attention_cpu

        return _report("One layer's decode step", attention_cpu.run(method), _CPU_TIMES, as_json, plot)
    columns = {"GB/s (ceiling)": lambda row: f"{row['gb_per_second']:,.0f} ({row['ceiling_gb_per_second']:,.0f})"}
    _report("One layer's decode step", run(method), _TIMES | _FP8 | columns, as_json, plot)


def extend(method: Method = "refined", as_json: JsonOption = False, plot: Plot = None) -> None:
    """Time drafts, turns and chunks on a cached prefix in one layer, beside the fastest BF16 attention."""
    from oscar_eval.speed.extend import run

    _report("New tokens on a cached prefix, in one layer", run(method), _TIMES | _FP8, as_json, plot)


def prefill(method: Method = "refined", as_json: JsonOption = False, plot: Plot = None) -> None:
    """Time chunked prefill of one layer, write included, beside the fastest BF16 attention."""
    from oscar_eval.speed.prefill import run

    columns = {
        "TFLOP/s": lambda row: f"{row['tflops']:.0f}",
        "Scratch MiB": lambda row: f"{row['scratch_bytes'] / 2**20:.0f}",
    }
    _report("One layer's prefill", run(method), _TIMES | columns, as_json, plot)


def _report(
    title: str,
    results: Iterator[tuple[str, Row | None]],
    columns: dict[str, Callable[[Row], str]],
    as_json: bool,
    picture: Path | None,
) -> None:
    from rich.console import Console
    from rich.table import Column, Table

    from oscar_eval.speed import plot

    if picture:
        plot.check_target(picture)
    rows = []
    for name, row in results:
        print(f"{name}: {'measured' if row else 'left out, too large for the free GPU memory'}", file=sys.stderr)
        rows += [row] if row else []
    if not rows:
        raise OscarError("No case fits the free GPU memory. Stop other programs on the GPU.")
    if as_json:
        print(json.dumps(rows, indent=2))
    else:
        table = Table("Case", *(Column(name, justify="right") for name in columns), title=f"{title}, {rows[0]['card']}")
        for row in rows:
            table.add_row(row["case"], *(show(row) for show in columns.values()))
        Console().print(table)
    if picture:
        plot.save(rows, title, picture)


def register(app: typer.Typer) -> None:
    group = typer.Typer(no_args_is_help=True, help="Measure speed against a 16-bit cache on this machine.")
    group.command()(attention)
    group.command()(extend)
    group.command()(prefill)
    bench_model.register(group)
    bench_cache.register(group)
    bench_serve.register(group)
    app.add_typer(group, name="bench")
