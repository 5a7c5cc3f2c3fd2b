"""CUDA graph capture through the driver API.

PyTorch's own capture takes over the device's random generator, and keeps it if capture fails. That would break sampling
in other threads, so PyTorch is used here only for the memory pool.
"""

import collections
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from oscar_kv.attention.cuda.compiler import checked

# By device, the memory pools and streams of deleted graphs. They are reused, as cuBLAS keeps a workspace in them.
_idle: collections.defaultdict[torch.device, list[tuple[Any, Any]]] = collections.defaultdict(list)


class Graph:
    """Captures `work` without running it. If it waits for the GPU or draws random numbers, that is a RuntimeError."""

    def __init__(self, device: torch.device, work: Callable[[], Tensor]) -> None:
        from cuda.bindings import driver

        self._device, self._launch = device, driver.cuGraphLaunch
        with torch.cuda.device(device):
            try:
                memory, stream = _idle[device].pop()
            except IndexError:
                handle = checked(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value))
                memory, stream = torch.cuda.MemPool(), torch.cuda.ExternalStream(int(handle))
            weakref.finalize(self, _idle[device].append, (memory, stream))
            relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED  # the allocator may need more memory
            with torch.cuda.stream(stream), torch.cuda.use_mem_pool(memory):
                checked(driver.cuStreamBeginCapture(stream.cuda_stream, relaxed))
                try:
                    self._output = work()
                finally:
                    ended = driver.cuStreamEndCapture(stream.cuda_stream)
                    if not int(ended[0]):
                        weakref.finalize(self, driver.cuGraphDestroy, ended[1]).atexit = False
            self._program = checked(driver.cuGraphInstantiate(checked(ended), 0))
            weakref.finalize(self, driver.cuGraphExecDestroy, self._program).atexit = False

    def replay(self) -> Tensor:
        """Launch on the current stream, and return a copy of the output."""
        with torch.cuda.device(self._device):
            checked(self._launch(self._program, torch.cuda.current_stream().cuda_stream))
        return self._output.clone()
