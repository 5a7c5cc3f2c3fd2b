"""The probe that tells whether a layer's values may be folded. An engine runs the layer once while it watches."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from oscar_kv.calibration.capture import output_projection

_SCALE = 64  # values are scaled by it, which is exact, and large enough that a clamp would show


class ValuePath:
    """Follows values into attention, and its result into the output projection. Folding needs both unchanged."""

    def __init__(self, block: Any, width: int) -> None:
        """`block` holds the projections. The values are the last `width` outputs of theirs."""
        self.values, self.output = first_of(block, "qkv_proj", "v_proj"), output_projection(block)
        self.arrived = self.is_direct = False  # at attention, and from there at the output projection too
        self._width = width
        self._projected: Tensor | None = None
        self._attended: Tensor | None = None

    def hook(self, hooks: contextlib.ExitStack) -> None:
        if self.values is not None and self.output is not None:
            hooks.enter_context(self.values.register_forward_hook(self._after_values))
            hooks.enter_context(self.output.register_forward_pre_hook(self._before_output))

    def see(self, values: Tensor, output: Tensor) -> None:
        """Look at attention's `values` [tokens, ...], and scale its `output` [tokens, ...] back in place."""
        if self._projected is not None:
            self.arrived = torch.equal(values.flatten(), self._projected.flatten())
            self._attended = output.div_(_SCALE).clone()

    def _after_values(self, module: Any, inputs: Any, output: Any) -> None:
        projected = output[0] if isinstance(output, tuple) else output
        self._projected = projected[..., -self._width :].mul_(_SCALE).clone()

    def _before_output(self, module: Any, inputs: Any) -> None:
        given = inputs[0] if inputs else None
        if self._attended is not None and isinstance(given, Tensor):
            self.is_direct = self.arrived and torch.equal(given.flatten(), self._attended.flatten())


def first_of(block: Any, *names: str) -> Any:
    return next((getattr(block, name) for name in names if hasattr(block, name)), None)
