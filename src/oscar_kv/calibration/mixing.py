"""A Hadamard matrix, tilted so that error feedback leaves every channel the same error."""

import torch
from torch import Tensor

from oscar_kv.codec.rotation import hadamard


def even_mixing(noise: Tensor) -> Tensor:
    """An orthogonal Q [heads, D, D] for which the Cholesky factor of Qᵀ·diag(noise)·Q has a constant diagonal.

    This is the geometric mean decomposition of sorted `noise` [heads, D], built from butterflies. The usual chain of
    rotations is sparse, so one outlier overloads a channel; here every direction reaches every channel. Where D has
    an odd factor, the diagonal is only nearly constant.
    """
    heads, size = noise.shape
    if size % 2:
        return hadamard(size).expand(heads, -1, -1)
    first, second = noise.sqrt().chunk(2, -1)
    cos, sin = ((part / (first + second)).sqrt()[..., None] for part in (second, first))
    inner = even_mixing(first * second)
    return torch.cat([torch.cat([cos * inner, sin * inner], 2), torch.cat([sin * inner, -cos * inner], 2)], 1)


def shaping(noise: Tensor) -> tuple[Tensor, Tensor]:
    """`even_mixing`, and the strictly upper N for which white errors e·(I + N) have that spectrum, up to a factor.

    `noise` is [heads, groups, channels]. Each group is shaped by itself: one that took up the errors of the groups
    before it would need a wider step than they do.
    """
    blocks = even_mixing(noise.flatten(0, 1)).unflatten(0, noise.shape[:2])
    mixing = torch.stack([torch.block_diag(*head) for head in blocks])
    upper = torch.linalg.cholesky(mixing.mT * noise.flatten(1)[:, None] @ mixing, upper=True)
    return mixing, (upper / upper.diagonal(0, 1, 2)[..., None]).triu(1)
