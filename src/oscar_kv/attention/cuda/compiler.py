"""Compile the kernels with NVRTC, which comes with PyTorch's CUDA build, and keep the result on disk."""

import functools
from importlib import resources
from typing import Any

from oscar_kv.attention.binaries import compiled
from oscar_kv.attention.cuda.variant import Defines
from oscar_kv.errors import OscarError


@functools.cache
def sources() -> dict[str, bytes]:
    folder = resources.files(__package__) / "kernels"
    return {file.name: file.read_bytes() for file in sorted(folder.iterdir(), key=lambda file: file.name)}


def checked(result: tuple[Any, ...]) -> Any:
    """Unpack the (status, *values) that a call into cuda-bindings returns, and raise on an error."""
    status, *values = result
    if int(status):
        raise RuntimeError(f"CUDA call failed: {status.name}")
    return values[0] if len(values) == 1 else tuple(values)


def build(name: str, defines: Defines, architecture: int) -> bytes:
    """The machine code of `kernels/<name>`. For a card newer than NVRTC it is PTX, which the driver then compiles."""
    nearest = max(known for known in checked(_nvrtc().nvrtcGetSupportedArchs()) if known <= architecture)
    target = f"sm_{nearest}" if nearest == architecture else f"compute_{nearest}"
    target += "a" if architecture == 90 else ""  # for wgmma
    options = [f"-arch={target}", "-std=c++17", "-default-device"]  # generic lambdas need the last
    options += [f"-D{key}={value}" for key, value in defines]
    return compiled((name, options, checked(_nvrtc().nvrtcVersion()), sources()), lambda: _compile(name, options))


def _nvrtc() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        raise OscarError(f"NVRTC did not load ({error}). Install PyTorch's CUDA build, which brings it.") from error
    return nvrtc


def _compile(name: str, options: list[str]) -> bytes:
    nvrtc, files = _nvrtc(), sources()
    names = [file.encode() for file in files]
    program = checked(nvrtc.nvrtcCreateProgram(files[name], b"main.cu", len(files), list(files.values()), names))
    try:
        if int(nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])[0]):
            log = bytes(checked(nvrtc.nvrtcGetProgramLogSize(program)))
            checked(nvrtc.nvrtcGetProgramLog(program, log))
            raise OscarError(
                f"NVRTC could not build {name} with {options[0]}: {' '.join(log.decode().split())[:1000]} "
                "Install a PyTorch whose CUDA version supports this GPU."
            )
        kind = "CUBIN" if options[0].startswith("-arch=sm_") else "PTX"
        image = bytes(checked(getattr(nvrtc, f"nvrtcGet{kind}Size")(program)))
        checked(getattr(nvrtc, f"nvrtcGet{kind}")(program, image))
        return image
    finally:
        nvrtc.nvrtcDestroyProgram(program)
