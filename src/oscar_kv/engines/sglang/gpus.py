"""Whether the GPU kernels can serve. The launcher asks, so that a refusal comes before calibration and weights."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from oscar_kv.attention.cuda.variant import MAX_QUERIES, USE_TORCH, Format
from oscar_kv.cache.budget import rank_heads
from oscar_kv.errors import OscarError
from oscar_kv.profile import ModelIdentity, Profile

_USE_CPU = "or serve slowly on the CPU with `oscar-kv serve MODEL --device cpu`."


def require_cards(arguments: Any) -> None:
    """Only the cards that this machine's ranks will take count."""
    if not torch.cuda.is_available():
        raise OscarError(f"PyTorch sees no GPU. Check the driver and CUDA_VISIBLE_DEVICES, {_USE_CPU}")
    ranks = max(1, arguments.tp_size * arguments.dp_size // arguments.nnodes)
    for index in range(arguments.base_gpu_id, torch.cuda.device_count(), arguments.gpu_id_step)[:ranks]:
        if torch.version.cuda is None or torch.cuda.get_device_capability(index) < (8, 0):
            raise OscarError(
                f"The 2-bit cache needs an NVIDIA GPU from Ampere on, and GPU {index} is "
                f"{torch.cuda.get_device_name(index)}. Use another, {_USE_CPU}"
            )


def require_model(config: Any, dtype: torch.dtype, tp_size: int) -> None:
    if dtype not in (torch.bfloat16, torch.float16):
        raise OscarError(f"The GPU kernels do not take {dtype}. Use --dtype bfloat16 or float16, {_USE_CPU}")
    shape = ModelIdentity.from_config(config)
    assert shape.query_heads and shape.kv_heads
    if (queries := shape.query_heads // tp_size // rank_heads(shape.kv_heads, tp_size)[1]) > MAX_QUERIES:
        raise OscarError(
            f"The GPU kernels take up to {MAX_QUERIES} query heads a KV head, not {queries}. "
            f"Raise --tp-size above {max(shape.kv_heads, tp_size)}, {_USE_CPU}"
        )


def require_profile(profile: Profile, dtype: torch.dtype) -> None:
    with with_a_servers_fix():
        for codec in profile.layers.values():
            Format.of(codec, dtype)


@contextlib.contextmanager
def with_a_servers_fix() -> Iterator[None]:
    """The kernels' refusals offer `--attention torch`, which a server does not have."""
    try:
        yield
    except OscarError as error:
        raise OscarError(str(error).replace(USE_TORCH, _USE_CPU)) from None
