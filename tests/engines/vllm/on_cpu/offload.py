"""Plain copies in place of the CUDA ones that move blocks to the host and back. What to move is vLLM's own choice."""

import ctypes
import os

import torch
from vllm.v1.kv_offload.base import OffloadingWorker, TransferResult
from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec


class Worker(OffloadingWorker):
    def __init__(self, spec, caches):
        (blocks,) = (each.tensor for each in caches.tensors)
        size, self._done = spec.num_chunks * blocks.shape[1], []
        if spec.replicated_layout:  # the first rank writes, and all read
            path = os.path.join(os.environ["OSCAR_KV_CACHE"], f"host-{spec.config.engine_id}")
            memory = torch.from_file(path, shared=True, size=size, dtype=torch.uint8)
        else:
            memory = torch.empty(size, dtype=torch.uint8)
        self._host = memory.view(spec.num_chunks, -1)

    def _copy(self, job, device, host, order):
        for address, size, chunk in zip(device.ptrs.tolist(), device.sizes.tolist(), host.chunk_ids, strict=True):
            assert size <= self._host.shape[1]
            ctypes.memmove(*(address, self._host[chunk].data_ptr())[::order], size)
        self._done.append(TransferResult(job, True, int(device.sizes.sum()), 0.0))
        return True

    def submit_store(self, job, device, host):
        return self._copy(job, device, host, -1)

    def submit_load(self, job, host, device, expedited=False):
        return self._copy(job, device, host, 1)

    def get_finished(self):
        done, self._done = self._done, []
        return done

    def wait(self, jobs):
        pass


class Spec(CPUOffloadingSpec):
    def _uses_shared_region(self):
        return True

    def get_worker(self, caches):
        return Worker(self, caches)
