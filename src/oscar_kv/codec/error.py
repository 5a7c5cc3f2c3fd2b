"""The one figure of rounding error that calibration records and a server samples."""

from torch import Tensor

from oscar_kv.codec.rounding import TINY


def relative_error(exact: Tensor, restored: Tensor) -> Tensor:
    """Σ‖restored − exact‖² / Σ‖exact‖² of each head's vectors [KV heads, n, D], averaged over heads.

    The vectors are in the model's basis. The result is a scalar on their device, and nothing waits for it.
    """
    exact = exact.float()
    return ((restored.float() - exact).square().sum((1, 2)) / exact.square().sum((1, 2)).clamp_min(TINY)).mean()
