"""The cache behind the interfaces of SGLang's hierarchical cache: a pool in host memory, and files."""

import contextlib
import dataclasses
import logging
import os
import shutil
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from oscar_kv.attention import PAGE
from oscar_kv.cache import host, stored
from oscar_kv.cache.budget import GIB
from oscar_kv.engines.sglang import upstream
from oscar_kv.engines.sglang.slots import Slots
from oscar_kv.engines.sglang.upstream import HiCacheFile, HostKVCache, StackStrategy, context, overrides
from oscar_kv.errors import OscarError
from oscar_kv.serving.settings import read_settings

log = logging.getLogger("sglang.oscar_kv")
_KEPT_FREE = 0.05  # of the disk under the default folder, which is usually the home folder's


@overrides(HostKVCache, own=("__init__", "_sizes"))
class HostPool(HostKVCache):
    """Whole pages, of all layers at once, and after them the sinks."""

    def __init__(self, pool: Any) -> None:
        self.device_pool, self.layer_num, self.target_layer_num = pool, pool.layer_num, pool.layer_num
        self.slots: Slots = pool.slots
        self._transfer_device, flags = self.slots.cache.device, context.get_memory()
        super().__init__(
            dtype=torch.uint8,
            device_capacity_tokens=pool.size,
            size_per_token=self.get_size_per_token(),
            start_layer=0,
            end_layer=pool.layer_num,
            host_to_device_ratio=flags.hicache_ratio,
            host_size=flags.hicache_size,
            page_size=pool.page_size,
            layout=flags.hicache_mem_layout,
            pin_memory=self._transfer_device.type == "cuda",
            device="cpu",
        )
        pages, sinks = self.kv_buffer.split(self._sizes())
        self._memory = pages.view(self.page_num, -1)
        self._pages, self.sinks = host.HostPages(self.slots.pages, self._memory), None
        if len(sinks):
            self.sinks = self.slots.keep_sinks_in(sinks := sinks.view(-1, self.slots.sink_bytes))
        if context.get_parallel().tp_rank == 0:
            sizes = f"{self.size:,} tokens and {len(sinks):,} shared sinks in {self.kv_buffer.nbytes / GIB:.2f} GiB"
            log.info("oscar-kv: the host keeps %s for each rank", sizes)

    def _sizes(self) -> list[int]:
        pages, sink = self.size * self.size_per_token, self.slots.sink_bytes
        # Ranks' pages and sinks are equally large, so they all keep as many.
        return [pages, sink * (read_settings().sink_entries or host.sink_entries(pages, sink))]

    def get_size_per_token(self) -> int:
        return self.slots.cache.page_bytes // PAGE

    def get_mapping_lengths(self) -> list[int]:
        return [sum(self._sizes())]

    def init_kv_buffer(self) -> Tensor:
        shape = (sum(self._sizes()),)
        return upstream.alloc_with_host_register(shape, torch.uint8, "cpu", self.pin_memory, self.allocator)

    def backup_from_device_all_layer(
        self, device_pool: Any, host_indices: Tensor, device_indices: Tensor, io_backend: str
    ) -> None:
        with self.slots.between_steps():
            self._pages.save(self._page_ids(device_indices), self._page_ids(host_indices))

    def load_to_device_per_layer(
        self,
        device_pool: Any,
        host_indices: Tensor,
        device_indices: Tensor,
        layer_id: int,
        io_backend: str,
        *,
        is_draft: bool = False,
    ) -> None:
        if layer_id == 0:  # a page holds all layers
            with self.slots.between_steps():
                self._pages.load(self._page_ids(device_indices), self._page_ids(host_indices))

    def get_data_page(self, index: int, flat: bool = True) -> Tensor:
        return self._memory[int(index) // self.page_size]

    def get_dummy_flat_data_page(self) -> Tensor:
        return torch.empty_like(self._memory[0])

    def set_from_flat_data_page(self, index: int, data_page: Tensor) -> None:
        self.get_data_page(index).copy_(data_page)


@overrides(HiCacheFile, own=("__init__", "touch", "_path"))
class Files(HiCacheFile):
    """One checksummed file a page. Its name is SGLang's hash of the tenant and tokens, our namespace, and the rank."""

    def __init__(self, config: Any, pool: HostPool) -> None:
        if (namespace := pool.slots.namespace) is None:
            raise OscarError("The 2-bit cache hashes its weights at start-up. Restart with --hicache-storage-backend.")
        extra = dict(config.extra_config or {})
        given = os.environ.get("SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR") or extra.get("file_storage_path")
        extra["file_storage_path"] = str(folder := stored.open_folder(given))
        if not given and "SGLANG_HICACHE_FILE_BACKEND_MIN_FREE_SPACE" not in os.environ:
            extra.setdefault("min_free_space", int(_KEPT_FREE * shutil.disk_usage(folder).total))
        if extra.get("adopt_old_pages") is True:
            log.info("oscar-kv: adopted %d files of release 0.1 for these weights", stored.adopt(folder, namespace))
        if config.tp_rank == 0:
            log.info("oscar-kv: pages are stored in %s", folder)
        super().__init__(dataclasses.replace(config, model_name=namespace, extra_config=extra))

    def get(self, key: str, target_location: Tensor, target_sizes: Any = None) -> Tensor | None:
        path, size = self._path(key), stored.HEADER_BYTES + len(target_location)
        file = super().get(key, torch.empty(size, dtype=torch.uint8))
        if file is not None and (contents := stored.unseal(path.stem, file)) is not None:
            return contents
        with contextlib.suppress(OSError):
            # One that merely could not be read just now stays. A damaged one would never be written again.
            if file is not None or path.stat().st_size != size:
                path.unlink()
                log.warning("oscar-kv: %s was damaged. It is removed, and computed again.", path)
                self._evictor.abort(path.stem)
                if self.metadata_cache is not None:
                    self.metadata_cache.remove(path.stem)
        return None

    def set(self, key: str, value: Any = None, target_location: Any = None, target_sizes: Any = None) -> bool:
        path = self._path(key)
        if self.touch(key):
            return True
        if not self._evictor.reserve(path.stem, stored.HEADER_BYTES + len(value), key=path.stem):
            return False
        try:
            stored.write(path, value)  # SGLang's own files are readable by everyone
        except OSError as error:
            log.error("oscar-kv: cannot write %s: %s", path, error.strerror)
            self._evictor.abort(path.stem)
            return False
        self._evictor.commit(path.stem)
        return True

    def touch(self, key: str) -> bool:
        """Mark a file as used, if it exists."""
        if found := self.exists(key):
            self._evictor.touch((path := self._path(key)).stem, str(path))
        return found

    def _path(self, key: str) -> Path:
        return Path(self.file_path, f"{self._get_suffixed_key(key)}.bin")


@overrides(StackStrategy)
class Strategy(StackStrategy):
    def build(self, *, cache: Any, kvcache: Any, params: Any, server_args: Any, **options: Any) -> Any:
        pool, layers = HostPool(kvcache), kvcache.layer_num
        entry = upstream.build_pool_entry(
            name=upstream.PoolName.KV,
            host_pool=pool,
            device_pool=kvcache,
            layer_mapping={0: 0},
            transfer_layer_id_max=layers,
            is_anchor=True,
        )
        group = upstream.HostPoolGroup([entry])
        controller = upstream.build_cache_controller(
            params=params, host_pool_group=group, transfer_layer_id_max=layers, **options
        )

        def write_sink(key: bytes, pages: Tensor) -> None:
            files, name = controller.storage_backend, _sink_name(key)  # they can be attached and detached while serving
            if files is not None and not files.touch(name):
                files.set(name, stored.export_sink(pool.slots.cache.spec, pages))

        if pool.sinks is not None:
            pool.sinks.write = write_sink
        pools = {upstream.ComponentType.FULL: pool}
        return upstream.StackBuildResult(group, controller, pools, pools_desc="2-bit pages")


def fetch_sink(slots: Slots, key: bytes | None, tree: Any) -> None:
    """Read a sink that only the files have. All ranks call this alike, and all keep it or none does."""
    sinks, spec, files = slots.host, slots.cache.spec, tree.cache_controller.storage_backend
    if sinks is None or key is None or key in sinks:
        return
    name, sink = _sink_name(key), None
    if files.exists(name):
        sink = files.get(name, torch.empty(stored.sink_bytes(spec), dtype=torch.uint8))
    found = torch.tensor([int(sink is not None)])
    tree._all_reduce_attn_groups(found, torch.distributed.ReduceOp.MIN)
    if found and sink is not None:
        sink = sink.to(slots.cache.device)  # the scheduler waits for the conversion, which is slow on a CPU
        sinks.adopt(key, stored.import_sink(spec, sink, slots.cache.page_bytes), slots.offered)


def _sink_name(key: bytes) -> str:
    return f"{key.hex()}.sink"
