"""The one figure of rounding error that calibration records and a server samples."""

import torch
from torch import Tensor

from oscar_kv.codec import Codec


def relative_error(codec: Codec, exact: Tensor, restored: Tensor) -> Tensor:
    """‖restored − exact‖² / ‖exact‖², averaged over rows [KV heads, n, D]. A scalar on the rows' device; no sync."""
    exact, tiny = exact.float(), torch.finfo(torch.float32).tiny
    return ((restored.float() - exact).square().sum(-1) / exact.square().sum(-1).clamp_min(tiny)).mean()
