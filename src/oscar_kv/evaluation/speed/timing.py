"""Timing on a GPU, and the ceiling to hold it against."""

import functools
import statistics
import warnings
from collections.abc import Callable, Sequence

import torch

from oscar_kv.errors import OscarError

Call = Callable[[], object]

COLD_BYTES = 2**29  # inputs are rotated among copies that total this much, several times any card's L2


def require_gpu() -> torch.device:
    if not torch.cuda.is_available():
        raise OscarError("The speed benchmarks need an NVIDIA GPU, and PyTorch sees none. Run them on a GPU host.")
    return torch.device("cuda", torch.cuda.current_device())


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


def replayed_microseconds(calls: Sequence[Call]) -> float:
    """The time of one call when a CUDA graph replays them in turn, as a server replays its layers."""
    for call in calls:
        call()
    turns, graph = list(calls) * -(-8 // len(calls)), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in turns:
            call()
    return microseconds(graph.replay) / len(turns)


@functools.cache
def ceiling_gb_per_second() -> float:
    """The better of summing and copying 2 GiB; a copy counts bytes read and written."""
    source = torch.rand(2**29, device=require_gpu())
    read = replayed_microseconds([source.sum])
    copy = replayed_microseconds([functools.partial(torch.empty_like(source).copy_, source)])
    return source.nbytes / min(read, copy / 2) / 1e3
