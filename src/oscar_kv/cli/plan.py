"""`oscar-kv plan`: what fits on a GPU, from the model's config alone."""

import dataclasses
import json
import re
from typing import Annotated

import typer

from oscar_kv import defaults
from oscar_kv.cli.options import JsonOption, ModelArgument, RecentOption, SinkOption, WindowBitsOption
from oscar_kv.engines import servers
from oscar_kv.errors import OscarError


def register(app: typer.Typer) -> None:
    app.command()(plan)


def plan(
    model: ModelArgument,
    engine: Annotated[str, typer.Option(help="sglang or vllm.")] = "sglang",
    gpu_memory: Annotated[float, typer.Option(metavar="G", help="GiB of each GPU.")] = 80,
    context: Annotated[
        str | None,
        typer.Option(
            "--context",
            metavar="N",
            help="Tokens of each request, such as 2048 or 32K. Default: 32K or the model's limit.",
        ),
    ] = None,
    tp: Annotated[
        int,
        typer.Option(
            "--tp", "--tp-size", "--tensor-parallel-size", metavar="N", min=1, help="GPUs that share the model."
        ),
    ] = 1,
    mem_fraction_static: Annotated[
        float | None,
        typer.Option(
            "--mem-fraction-static",
            "--gpu-memory-utilization",
            help="The share of each GPU for weights and cache. Default: the engine's own.",
        ),
    ] = None,
    max_running_requests: Annotated[
        int | None,
        typer.Option(
            "--max-running-requests",
            "--max-num-seqs",
            metavar="N",
            min=1,
            help="The cap on running requests. Default: the server's own.",
        ),
    ] = None,
    bits: Annotated[
        float | None, typer.Option(metavar="B", help=f"Bits an element, as in calibrate ({defaults.BITS}).")
    ] = None,
    host_memory: Annotated[
        float | None, typer.Option(metavar="G", help="GiB of host memory for offloaded prefixes, for all GPUs.")
    ] = None,
    sink: SinkOption = defaults.SINK,
    recent: RecentOption = defaults.RECENT,
    window_bits: WindowBitsOption = None,
    as_json: JsonOption = False,
) -> None:
    """How many tokens and requests a server can hold in BF16, in FP8 and in the 2-bit cache. Fetches no weights."""
    from oscar_kv.attention import Windows
    from oscar_kv.methods import REFINED
    from oscar_kv.models import load_config
    from oscar_kv.serving.plan import make_plan

    for_vllm = servers.choose(engine) is servers.VLLM
    share, cap = (
        ("gpu-memory-utilization", "max-num-seqs") if for_vllm else ("mem-fraction-static", "max-running-requests")
    )
    result = make_plan(
        load_config(model),
        gpu_gib=gpu_memory,
        fraction=mem_fraction_static,
        context=None if context is None else _tokens(context),
        tp_size=tp,
        bits=bits,
        windows=Windows(sink, recent, bits=REFINED.window_bits if window_bits is None else window_bits),
        max_requests=max_running_requests,
        for_vllm=for_vllm,
        host_gib=host_memory,
    )
    if as_json:
        print(json.dumps(dataclasses.asdict(result), indent=2))
        return
    print(
        f"{tp} x {gpu_memory:g} GiB, each with {result.weight_gib:.1f} of weights and {result.cache_gib:.1f} of cache "
        f"at --{share} {result.mem_fraction_static:g}"
    )
    print(f"{'Cache':<8}{'Bits':>6}{'Tokens':>14}{'vs BF16':>9}  Requests of {result.context:,} tokens")
    for row in result.caches:
        gain = row.tokens / max(result.caches[0].tokens, 1)
        print(f"{row.cache:<8}{row.bits_per_element:>6.2f}{row.tokens:>14,}{gain:>8.1f}x  {row.requests:,}")
    if result.stock_gib:
        print(f"Beside the 2-bit cache, the other layers keep their native state in {result.stock_gib:.1f} GiB.")
    if result.most_requests > result.caches[-1].requests:
        print(f"With --{cap} {result.most_requests}, that many fit in the 2-bit cache.")
    if result.host_flags:
        moved = "loaded from there" if for_vllm else "sent from prefill to decode"
        print(f"\n{host_memory:g} GiB of host memory, with {result.host_flags}")
        print(f"{'Cache':<8}{'Prefixes':>10}  MiB of one, {moved}")
        for row in result.caches:
            print(f"{row.cache:<8}{row.host_prefixes:>10,}  {(row.transfer_bytes or 0) / 2**20:,.1f}")


def _tokens(given: str) -> int:
    if not (match := re.fullmatch(r"0*([1-9]\d{0,11})(K?)", given.strip().upper())):
        raise OscarError(f"--context {given!r} is no length. Give a whole number, such as 2048 or 32K.")
    return int(match[1]) * (1024 if match[2] else 1)
