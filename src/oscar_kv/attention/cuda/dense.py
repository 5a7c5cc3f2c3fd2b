"""Stock 16-bit attention for prefill. Each function returns the output and its log-sum-exp [heads, queries]."""

import itertools

import torch
from torch import Tensor

from oscar_kv.attention import partial
from oscar_kv.attention.batch import PrefillBatch, Scoring

# On Hopper and later, cuDNN is nearly twice as fast as FlashAttention 2, but it builds a plan for every new shape.
# So it gets only round shapes, which are few, and long enough to repay that.
ROUND = 8192
_ROUND_QUERIES = (2048, 4096, 8192, 16384)


def suits_cudnn(queries: Tensor) -> bool:
    count, _, size = queries.shape
    return (
        count in _ROUND_QUERIES
        and size in (64, 128)
        and queries.is_cuda
        and torch.cuda.get_device_capability(queries.device)[0] in (9, 10)
        and torch.backends.cudnn.is_available()
    )


def attend(queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring, causal: bool) -> tuple[Tensor, Tensor]:
    """One sequence's queries [n, heads, D] over keys and values [m, KV heads, D]; m = n if causal."""
    heads_first = [tensor.transpose(0, 1) for tensor in (queries, keys, values)]
    if scoring.softcap is not None or not queries.is_cuda:  # no stock kernel in PyTorch has a soft cap
        result = partial.attend(heads_first[0], heads_first[1], heads_first[2], scoring, causal=causal)
        return result.output.transpose(0, 1), result.lse.contiguous()
    batched = [tensor[None] for tensor in heads_first]
    if suits_cudnn(queries) and (causal or len(keys) % ROUND == 0):
        cudnn = torch.ops.aten._scaled_dot_product_cudnn_attention
        output, lse, *_ = cudnn(*batched, None, True, 0.0, causal, False, scale=scoring.scale)
    else:
        flash = torch.ops.aten._scaled_dot_product_flash_attention
        output, lse, *_ = flash(*batched, 0.0, causal, False, scale=scoring.scale)
    return output[0].transpose(0, 1), lse.reshape(queries.shape[1], -1).contiguous()


def attend_within_spans(
    queries: Tensor, keys: Tensor, values: Tensor, batch: PrefillBatch, scoring: Scoring
) -> tuple[Tensor, Tensor]:
    """Causal attention of every span over itself."""
    pieces = [slice(*ends) for ends in itertools.pairwise(batch.offsets) if ends[0] < ends[1]]
    if len(pieces) == 1:
        return attend(queries, keys, values, scoring, True)
    if scoring.softcap is not None or not queries.is_cuda:
        results = [attend(queries[piece], keys[piece], values[piece], scoring, True) for piece in pieces]
        return torch.cat([output for output, _ in results]), torch.cat([lse for _, lse in results], 1)
    # A bound of 1 would select a decoding shortcut that assumes no empty span and lays the sums out differently.
    offsets, longest = batch.device_offsets, max(2, *(span.count for span in batch.spans))
    output, lse, *_ = torch.ops.aten._flash_attention_forward(
        queries, keys, values, offsets, offsets, longest, longest, 0.0, True, False, scale=scoring.scale
    )
    return output, lse
