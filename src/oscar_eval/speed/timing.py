"""Timing on a GPU, and the ceiling to hold it against."""

import functools
import platform
import statistics
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from oscar_kv.errors import OscarError

Call = Callable[[], object]

COLD_BYTES = 2**29  # inputs are rotated among copies that total this much, several times any card's L2


def require_gpu() -> None:
    if not torch.cuda.is_available():
        raise OscarError("The speed benchmarks need an NVIDIA GPU, and PyTorch sees none. Run them on a GPU host.")


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    threads = torch.get_num_threads()
    return f"{threads} {platform.machine()} CPU thread{'s' * (threads > 1)}"


def fits(nbytes: int) -> bool:
    torch.cuda.empty_cache()
    return nbytes + 2**30 < torch.cuda.mem_get_info()[0]


def is_available(backend: str, call: Call) -> bool:
    """cuDNN lacks some shapes on some cards. Each row lists the backends that ran."""
    try:
        with warnings.catch_warnings(action="ignore"):
            call()
    except RuntimeError as error:
        if backend != "cudnn" or isinstance(error, torch.OutOfMemoryError):
            raise
        return False
    return True


def microseconds(call: Call, repeats: int = 15, warm_ups: int = 2) -> float:
    """The median, by device events."""
    times = []
    for _ in range(warm_ups + repeats):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        call()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3)
    return statistics.median(times[warm_ups:])


def taking_turns(calls: Mapping[str, Call], turns: int = 6) -> dict[str, float]:
    """Each call's median time, with the host's work. Under load a card lowers its clock, so they alternate.

    A turn lasts about 50 ms or one call, and follows one that is not timed, as steps follow each other in a server.
    """
    times: dict[str, list[float]] = {name: [] for name in calls}
    counts = {name: max(1, int(5e4 / microseconds(call, repeats=1, warm_ups=1))) for name, call in calls.items()}
    for turn in range(turns):
        for name in list(calls)[:: 1 if turn % 2 else -1]:
            calls[name]()
            repeated = functools.partial(call_all, [calls[name]] * counts[name])
            times[name].append(microseconds(repeated, repeats=1, warm_ups=0) / counts[name])
    return {name: statistics.median(own) for name, own in times.items()}


def call_all(calls: Sequence[Call]) -> None:
    for call in calls:
        call()


def comparison(ours: float, theirs: Mapping[str, float]) -> dict[str, Any]:
    """The fields that all rows have. In `theirs`, "fp8" is that cache's kernel, and all others are BF16's."""
    bf16 = {name: time for name, time in theirs.items() if name != "fp8"}
    best = min(bf16.values())
    return {
        "microseconds": ours,
        "bf16_microseconds": best,
        "bf16_backends": bf16,
        "speedup": best / ours,
        "fp8_microseconds": theirs.get("fp8"),
        "card": torch.cuda.get_device_name(),
    }


def replayed_microseconds(calls: Sequence[Call]) -> float:
    """The time of one call when a CUDA graph replays them in turn, as a server replays its layers."""
    call_all(calls)
    turns, graph = list(calls) * -(-8 // len(calls)), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call_all(turns)
    return microseconds(graph.replay) / len(turns)


@functools.cache
def ceiling_gb_per_second() -> float:
    """The better of summing and copying 2 GiB; a copy counts bytes read and written."""
    source = torch.rand(2**29, device="cuda")
    read = replayed_microseconds([source.sum])
    copy = replayed_microseconds([functools.partial(torch.empty_like(source).copy_, source)])
    return source.nbytes / min(read, copy / 2) / 1e3
