"""KL, top-token agreement and perplexity, and their 95% intervals."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from oscar_eval.statistics import pooled
from oscar_kv.errors import OscarError

_BLOCK = 64  # neighbouring tokens err together, so they are resampled together
_RESAMPLES = 1000
_ROWS = 64  # of logits in float32 at once

Interval = tuple[float, float]


@dataclass(frozen=True)
class Estimate:
    value: float
    interval: Interval | None  # None for a sample of one


@dataclass(frozen=True)
class Figures:
    """Intervals are 95%, from a bootstrap over blocks of tokens. KL is KL(16-bit ‖ packed), in nats."""

    kl: float
    kl_interval: Interval
    kl_p99: float
    kl_p99_interval: Interval
    top_token_agreement: float
    top_token_agreement_interval: Interval
    perplexity: float
    perplexity_interval: Interval
    reference_perplexity: float
    perplexity_ratio: float
    perplexity_ratio_interval: Interval  # paired, so far narrower than that of the perplexity itself
    kl_by_text: dict[str, float]


def compare(reference: Tensor, logits: Tensor, following: Tensor) -> Tensor:
    """Compares two sets of logits [n, vocabulary], given the tokens [n or fewer] that follow each position.

    Returns [n, 4]: the KL, whether the top tokens agree, and both losses, which are NaN past the end of `following`.
    """
    rows = []
    for first in range(0, len(logits), _ROWS):
        exact, packed = (side[first : first + _ROWS].float().log_softmax(-1) for side in (reference, logits))
        targets = following[first : first + _ROWS, None].to(exact.device)
        row = exact.new_full((len(exact), 4), torch.nan)
        # Some models rule tokens out with -inf. Those add nothing, but any NaN must show.
        row[:, 0] = (exact.exp() * (exact - packed)).masked_fill_(exact == -torch.inf, 0).sum(-1).clamp_min(0)
        row[:, 1] = exact.argmax(-1) == packed.argmax(-1)
        for column, side in ((2, packed), (3, exact)):
            row[: len(targets), column] = -side[: len(targets)].gather(1, targets)[:, 0]
        rows.append(row.cpu())
    return torch.cat(rows).double()


def require_finite(figures: Tensor, cache: str, dtype: torch.dtype) -> None:
    if not figures.isfinite().all():
        raise OscarError(f"The predictions with {cache} are not finite in {dtype}. Use --dtype bfloat16 or float32.")


def summarize(comparisons: Sequence[tuple[str, Tensor]]) -> Figures:
    """Pools the passages, each given as its text's name and its rows [n, 4] from `compare`."""
    blocks = [block for _, rows in comparisons for block in rows.split(_BLOCK)]
    padded = torch.nn.utils.rnn.pad_sequence(blocks, batch_first=True, padding_value=torch.nan)
    draws = torch.randint(len(blocks), (_RESAMPLES, len(blocks)), generator=torch.Generator().manual_seed(0))
    resampled = torch.stack([_statistics(padded[draw]) for draw in draws])
    lows, highs = resampled.quantile(resampled.new_tensor([0.025, 0.975]), 0).tolist()
    kl, tail, agreement, perplexity, ratio = zip(
        _statistics(padded).tolist(), zip(lows, highs, strict=True), strict=True
    )
    by_text = {
        name: float(torch.cat([rows[:, 0] for text, rows in comparisons if text == name]).mean())
        for name in dict(comparisons)
    }
    return Figures(*kl, *tail, *agreement, *perplexity, perplexity[0] / ratio[0], *ratio, by_text)


def mean(groups: Sequence[Tensor], least: float = -math.inf) -> Estimate:
    """The mean of groups [n], with Student's interval, for too few independent groups to bootstrap."""
    found = pooled([float(group.sum()) for group in groups], [len(group) for group in groups])
    return Estimate(found.mean, (max(least, found.low), found.high) if len(groups) > 1 else None)


def _statistics(blocks: Tensor) -> Tensor:
    kl, agreement, loss, reference_loss = blocks.nanmean((0, 1))
    return torch.stack([kl, blocks[..., 0].nanquantile(0.99), agreement, loss.exp(), (loss - reference_loss).exp()])
