"""Plain copies in place of the CUDA ones that move blocks to the host and back. What to move is vLLM's own choice."""

import ctypes
import os

import torch
from vllm.v1.kv_offload.base import OffloadingWorker, TransferResult
from vllm.v1.kv_offload.cpu.shared_offload_region import SharedOffloadRegion
from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec


class Worker(OffloadingWorker):
    def __init__(self, spec, caches):
        (blocks,) = (each.tensor for each in caches.tensors)
        size, self._done = spec.num_chunks * blocks.shape[1], []
        if hasattr(spec, "secondary_tier_configs"):  # the scheduler's process copies between this memory and files
            rank = 0 if spec.replicated_layout else spec.config.parallel.rank
            sizes = spec.num_chunks, rank, spec.kv_bytes_per_chunk, spec.cpu_page_size_per_worker
            self._region = SharedOffloadRegion(spec._engine_id, *sizes)
            self._host = self._region.create_next_worker_view(blocks.shape[1])
            return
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

    def make_compute_wait(self, jobs):
        pass

    def shutdown(self):
        if hasattr(self, "_region"):
            del self._host
            self._region.cleanup()


def install():
    CPUOffloadingSpec._uses_shared_region = lambda _: True
    CPUOffloadingSpec.get_worker = lambda spec, caches: Worker(spec, caches)
