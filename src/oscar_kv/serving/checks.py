"""What a server can serve. The launcher asks, so that a refusal comes before calibration and weights."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from oscar_kv.attention.cuda.gpu import require_card
from oscar_kv.attention.cuda.variant import USE_TORCH, Format
from oscar_kv.errors import OscarError
from oscar_kv.models import attention_layers
from oscar_kv.profile import Profile
from oscar_kv.serving.latent import require_known_order, require_server

_USE_CPU = "or serve slowly on the CPU with `oscar-kv serve MODEL --device cpu`."


@contextlib.contextmanager
def with_a_servers_fix() -> Iterator[None]:
    """The kernels' refusals offer `--attention torch`, which a server does not have."""
    try:
        yield
    except OscarError as error:
        raise OscarError(str(error).replace(USE_TORCH, _USE_CPU)) from None


def require_model(config: Any, server: str | None = None) -> None:
    """`config` is a transformers config. What only the loaded model shows is for the engine to check."""
    attention_layers(config)
    require_known_order(config)
    if server:
        require_server(config, server)


@with_a_servers_fix()
def require_cards(first: int, step: int, count: int) -> None:
    """Only the cards that this machine's ranks will take count."""
    if not torch.cuda.is_available():
        raise OscarError(f"PyTorch sees no GPU. Check the driver and CUDA_VISIBLE_DEVICES, {_USE_CPU}")
    for index in range(first, torch.cuda.device_count(), step)[:count]:
        require_card(index)


def require_gpu_dtype(dtype: torch.dtype) -> None:
    if dtype not in (torch.bfloat16, torch.float16):
        raise OscarError(f"The GPU kernels do not take {dtype}. Use --dtype bfloat16 or float16, {_USE_CPU}")


@with_a_servers_fix()
def require_gpu_profile(profile: Profile, dtype: torch.dtype) -> None:
    for codec in profile.layers.values():
        Format.of(codec, dtype)


def require_agreement(caches: Sequence[str]) -> None:
    """`caches` describes each tensor-parallel rank's. Ranks that differ would find prefixes of different lengths."""
    for rank, cache in enumerate(caches):
        if cache != caches[0]:
            raise OscarError(
                f"Rank 0 has the cache [{caches[0]}] and rank {rank} has [{cache}]. "
                "Give every machine the same profile, flags and variables."
            )
