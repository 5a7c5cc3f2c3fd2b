"""The BF16 and FP8 kernels that ours are held against."""

import contextlib
import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from oscar_eval.speed.timing import Call

# From queries, keys and values [batch, heads, tokens, size], the call to time.
Kernel = Callable[[Tensor, Tensor, Tensor], Call]
FLASH3_DTYPES = {"flash3": torch.bfloat16, "fp8": torch.float8_e4m3fn}


def decode_kernels(key_dim: int, value_dim: int) -> dict[str, Kernel]:
    kernels: dict[str, Kernel] = {"cudnn": functools.partial(_fused, SDPBackend.CUDNN_ATTENTION)}
    if key_dim == value_dim <= 256:
        return kernels | {"flash": functools.partial(_fused, SDPBackend.FLASH_ATTENTION)}
    kernels["matrix products"] = _products
    if (key_dim, value_dim) == (576, 512):
        with contextlib.suppress(ImportError):
            from vllm.v1.attention.ops import flashmla

            if flashmla.is_flashmla_dense_supported()[0]:
                kernels["flashmla"] = _flashmla
    return kernels


def has_flash3() -> bool:
    """FlashAttention 3 comes with vLLM, and runs only on Hopper."""
    with contextlib.suppress(ImportError):
        from vllm import vllm_flash_attn

        return bool(vllm_flash_attn.is_fa_version_supported(3))
    return False


def flash3(queries: Tensor, keys: Tensor, values: Tensor) -> Call:
    """Causal attention for the last tokens of each request. Tensors are [batch, tokens, heads, size], in one dtype."""
    from vllm import vllm_flash_attn

    (batch, tokens, heads, _), count = keys.shape, queries.shape[1]
    requests = torch.arange(batch + 1, dtype=torch.int32, device=keys.device)
    ones = torch.ones(batch, heads, device=keys.device) if keys.itemsize == 1 else None
    return functools.partial(
        vllm_flash_attn.flash_attn_varlen_func,
        *(own.flatten(0, 1) for own in (queries, keys, values)),
        max_seqlen_q=count,
        cu_seqlens_q=requests * count,
        max_seqlen_k=tokens,
        cu_seqlens_k=requests * tokens,
        causal=True,
        q_descale=ones,
        k_descale=ones,
        v_descale=ones,
        fa_version=3,
    )


def _fused(backend: SDPBackend, queries: Tensor, keys: Tensor, values: Tensor) -> Call:
    def attend() -> None:
        with sdpa_kernel(backend):
            torch.nn.functional.scaled_dot_product_attention(queries, keys, values, enable_gqa=True)

    return attend


def _products(queries: Tensor, keys: Tensor, values: Tensor) -> Call:
    """A KV head's queries are the rows of one matrix. The history is cut into pieces, to fill the card."""
    batch, heads, tokens, size = keys.shape
    pieces = 32 if tokens % 32 == 0 else 1
    rows = queries.view(batch, heads, 1, -1, size) * size**-0.5
    keys, values = keys.unflatten(2, (pieces, -1)), values.unflatten(2, (pieces, -1))
    return lambda: ((rows @ keys.mT).softmax(-1) @ values).sum(2)  # and it is not charged for weighing the pieces


def _flashmla(queries: Tensor, keys: Tensor, values: Tensor) -> Call:
    """vLLM's build of DeepSeek's kernel, on pages of 64 tokens."""
    from vllm.v1.attention.ops import flashmla

    (batch, _, tokens, size), plan = keys.shape, flashmla.get_mla_metadata()[0]
    table = torch.arange(batch * tokens // 64, dtype=torch.int32, device=keys.device).view(batch, -1)
    inputs = queries.transpose(1, 2).contiguous(), keys.view(-1, 64, 1, size), table, table.new_full([batch], tokens)
    return functools.partial(flashmla.flash_mla_with_kvcache, *inputs, values.shape[-1], plan)
