"""Load kernels into PyTorch's CUDA context and launch them on its current stream."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from typing import Any

import torch

from oscar_kv.attention.cuda.compiler import build, checked
from oscar_kv.attention.cuda.variant import USE_TORCH, Card, Defines
from oscar_kv.errors import OscarError


class Gpu:
    def __init__(self, index: int) -> None:
        try:
            from cuda.bindings import driver
        except ImportError as error:
            raise OscarError("The GPU kernels need cuda-bindings. Run `pip install cuda-bindings`.") from error
        properties = torch.cuda.get_device_properties(index)
        architecture = 10 * properties.major + properties.minor
        shared = properties.shared_memory_per_block_optin  # type: ignore[attr-defined]
        self.card = Card(architecture, properties.multi_processor_count, shared)
        self._driver, self._index = driver, index
        self._context = checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(index))))
        self._modules: dict[tuple[str, Defines], Any] = {}
        self._pdl = driver.CUlaunchAttribute()
        self._pdl.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        self._pdl.value.programmaticStreamSerializationAllowed = 1

    @functools.cache  # noqa: B019 (there is one Gpu a device, for the life of the process)
    def kernel(self, source: str, defines: Defines, name: str) -> Any:
        driver, settings = self._driver, self._driver.CUfunction_attribute
        with self._current():
            if (source, defines) not in self._modules:
                image = build(source, defines, self.card.architecture)
                self._modules[source, defines] = checked(driver.cuModuleLoadData(image))
            kernel = checked(driver.cuModuleGetFunction(self._modules[source, defines], name.encode()))
            limit = settings.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            static = checked(driver.cuFuncGetAttribute(settings.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, kernel))
            checked(driver.cuFuncSetAttribute(kernel, limit, self.card.shared_bytes - static))
        return kernel

    def launch(
        self, kernel: Any, grid: tuple[int, int, int], threads: int, shared: int, arguments: Any, pdl: bool = False
    ) -> None:
        """`pdl` allows programmatic dependent launch: the kernel may start early, and must call `pdl_wait`."""
        stream = torch._C._cuda_getCurrentRawStream(self._index)  # the public call takes as long as the launch
        config = self._config(grid, threads, shared, stream, pdl)
        pointer = ctypes.c_void_p(ctypes.addressof(arguments))
        checked(self._driver.cuCtxPushCurrent(self._context))
        try:
            checked(self._driver.cuLaunchKernelEx(config, kernel, ctypes.addressof(pointer), 0))
        finally:
            self._driver.cuCtxPopCurrent()

    @functools.lru_cache(256)  # noqa: B019
    def _config(self, grid: tuple[int, int, int], threads: int, shared: int, stream: int, pdl: bool) -> Any:
        config = self._driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = grid
        config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
        config.sharedMemBytes, config.hStream = shared, self._driver.CUstream(stream)
        if pdl and self.card.architecture >= 90:
            config.attrs, config.numAttrs = [self._pdl], 1
        return config

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        """Make this GPU's context current. It may not be when a model is spread over several GPUs."""
        checked(self._driver.cuCtxPushCurrent(self._context))
        try:
            yield
        finally:
            self._driver.cuCtxPopCurrent()


def require_card(device: torch.device | int) -> None:
    """Refuse a device that the kernels cannot run on. This creates no CUDA context, so a launcher may call it."""
    device = torch.device("cuda", device) if isinstance(device, int) else device
    if device.type != "cuda" or torch.version.cuda is None or torch.cuda.get_device_capability(device) < (8, 0):
        name = f"GPU {device.index} is {torch.cuda.get_device_name(device)}" if device.type == "cuda" else None
        raise OscarError(
            f"The fused path needs an NVIDIA GPU from Ampere on, and {name or f'{device} is not one'}. "
            f"Use another, {USE_TORCH}"
        )


@functools.cache
def gpu_of(device: torch.device) -> Gpu:
    require_card(device)
    return Gpu(device.index)
