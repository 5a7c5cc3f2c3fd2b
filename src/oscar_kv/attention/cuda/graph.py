"""Recording a step's GPU work once, to launch it again without Python.

PyTorch's own graphs take over the device's random generator while they record, and keep it if they fail. That would
break sampling in other threads, so this records through the driver and leaves only the memory to PyTorch.
"""

import collections
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from oscar_kv.attention.cuda.compiler import checked

# By device, the memory and the stream of each graph that is gone. They are kept, as cuBLAS has a workspace in them.
_idle: collections.defaultdict[torch.device, list[tuple[Any, Any]]] = collections.defaultdict(list)


class Graph:
    """`work` is recorded, not run. If it waits for the GPU or draws random numbers, that is a RuntimeError."""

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
        """On the current stream."""
        with torch.cuda.device(self._device):
            checked(self._launch(self._program, torch.cuda.current_stream().cuda_stream))
        return self._output.clone()
