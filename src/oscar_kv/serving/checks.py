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

# Each has been read: all layers attend causally to everything, only through the engine's attention layer, and nothing
# stands between that layer and the value and output projections.
ARCHITECTURES = (
    "Glm4MoeForCausalLM",
    "LlamaForCausalLM",
    "MiniMaxM2ForCausalLM",
    "MistralForCausalLM",
    "Qwen2ForCausalLM",
    "Qwen3ForCausalLM",
    "Qwen3MoeForCausalLM",
)
_USE_CPU = "or serve slowly on the CPU with `oscar-kv serve MODEL --device cpu`."


@contextlib.contextmanager
def with_a_servers_fix() -> Iterator[None]:
    """The kernels' refusals offer `--attention torch`, which a server does not have."""
    try:
        yield
    except OscarError as error:
        raise OscarError(str(error).replace(USE_TORCH, _USE_CPU)) from None


def require_model(config: Any) -> None:
    """`config` is a transformers config."""
    full = attention_layers(config)  # refuses MLA and encoder-decoder models
    architecture = (config.architectures or [config.model_type])[0]
    if architecture not in ARCHITECTURES:
        names = ", ".join(name.removesuffix("ForCausalLM") for name in ARCHITECTURES)
        raise OscarError(f"In a server the 2-bit cache does not support {architecture}. Use one of: {names}.")
    if len(full) != config.num_hidden_layers:
        raise OscarError(
            "In a server the 2-bit cache needs full attention in every layer, and this model has sliding windows. "
            "Use another --kv-cache-dtype."
        )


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
