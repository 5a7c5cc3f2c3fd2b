"""Compile the kernels for this processor, keep them on disk, and run them on PyTorch's threads."""

import contextlib
import ctypes
import functools
import os
import sys
import threading
from importlib import resources
from pathlib import Path
from typing import Any

import torch

from oscar_kv.attention.binaries import compiled
from oscar_kv.attention.cpu import kernels
from oscar_kv.attention.cpu.arguments import Step
from oscar_kv.attention.spec import PAGE
from oscar_kv.attention.windows import OFFSET, TOP
from oscar_kv.codec.rounding import TINY
from oscar_kv.errors import OscarError

Target = tuple[str, str, str]  # LLVM's triple, processor and features

_lock = threading.RLock()
# A child must not inherit half a compilation.
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class Kernels:
    """Machine code, loaded into this process."""

    def __init__(self, image: bytes, target: Target) -> None:
        llvm = _llvm()
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(target))
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(image))
        self._engine.finalize_object()
        self._addresses = {e.__name__: self._engine.get_function_address(e.__name__) for e in kernels.ENTRIES}
        self._parallel_for, self._process = _parallel_for(), os.getpid()

    def run(self, name: str, step: Step, tasks: int) -> None:
        step.tasks, step.next_task[0] = tasks, 0
        # OpenMP's threads do not survive a fork, and it would wait for them forever.
        shares = tasks if os.getpid() == self._process else 1
        if self._parallel_for(0, shares, 1, self._addresses[name], ctypes.addressof(step)):
            raise RuntimeError("PyTorch could not run the CPU kernel on its threads")


def loaded() -> Kernels:
    with _lock:
        return _load()


@functools.cache
def _load() -> Kernels:
    target = host()
    return Kernels(build(target), target)


def host() -> Target:
    llvm, features = _llvm(), ""
    with contextlib.suppress(RuntimeError):  # on some systems the processor's name is all that LLVM knows
        features = llvm.get_host_cpu_features().flatten()
    return llvm.get_process_triple(), llvm.get_host_cpu_name(), features


def build(target: Target) -> bytes:
    """Return the cached object file for this processor, or compile it. One serves every model."""
    files = sorted((file.name, file.read_bytes()) for file in resources.files(__package__).iterdir() if file.is_file())
    constants = PAGE, TINY, OFFSET, TOP
    return compiled((target, _llvm().llvm_version_info, files, constants), lambda: compile_for(target))


def compile_for(target: Target) -> bytes:
    llvm, machine = _llvm(), _machine(target)
    with _lock:
        module = llvm.parse_assembly(kernels.source())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False  # done by hand
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return machine.emit_object(module)


def _machine(target: Target) -> Any:
    triple, processor, features = target
    return _llvm().Target.from_triple(triple).create_target_machine(processor, features, opt=2, jit=True)


@functools.cache
def _llvm() -> Any:
    try:
        from llvmlite import binding
    except (ImportError, OSError) as error:
        raise OscarError(
            f'llvmlite, which builds the CPU kernel, did not load ({error}). Install it, or use attention="torch".'
        ) from error
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return binding


def _parallel_for() -> Any:
    """`torch_parallel_for` of PyTorch's stable C API. It follows `torch.set_num_threads`; ctypes frees the GIL."""
    name = "libtorch_cpu.dylib" if sys.platform == "darwin" else "libtorch_cpu.so"
    bundled = Path(torch.__file__).parent / "lib" / name
    call = ctypes.CDLL(str(bundled) if bundled.exists() else name).torch_parallel_for
    call.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p] * 2
    return call
