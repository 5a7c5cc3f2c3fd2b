"""The default method's codec, from what rows look like and what an error in them costs."""

import torch
from torch import Tensor

from oscar_kv.codec import Codec
from oscar_kv.codec.rotation import paper_rotation

STEPS = {2: 1.15, 4: 0.38}


def refined_codec(cost: Tensor, *, bits: int, group_size: int) -> Codec:
    rotation, size = paper_rotation(cost.mean(0))[0], cost.shape[-1]
    cost = rotation.T @ cost @ rotation
    cost = cost + (0.02 * cost.diagonal(0, 1, 2).mean(-1) + 1e-30)[:, None, None] * torch.eye(size)
    upper = torch.linalg.cholesky(cost.inverse(), upper=True)
    feedback, forward = (upper / upper.diagonal(0, 1, 2)[..., None]).float(), rotation[None].float()
    return Codec(
        size, bits, group_size, "feedback", step=STEPS[bits], forward=forward, backward=forward.mT, feedback=feedback
    )
