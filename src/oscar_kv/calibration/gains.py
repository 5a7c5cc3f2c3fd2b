"""How much an error in each layer's attention changes the model's predictions, from forward passes alone.

The error's size is no guide: a norm or a factor may follow the projection, and the residual stream grows with depth.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from oscar_kv.calibration.capture import output_projection
from oscar_kv.calibration.progress import track
from oscar_kv.models import evaluating, input_device
from oscar_kv.profile.identity import attention_modules

_SINK = 4  # first tokens, which all attention leans on and the cache never rounds
_LAYERS = 6  # disturbed in one pass, each in its own copy of the text


def layer_gains(model: Any, ids: Tensor, layers: Sequence[int]) -> dict[int, float]:
    """The KL on ids [tokens] for each unit of energy by which a layer's projected output is disturbed.

    It is empty, so that all layers count alike, where the model has no logits or a projection cannot be found.
    """
    modules, gains = attention_modules(model), dict[int, float]()
    projections = {index: found for index in layers if (found := output_projection(modules.get(index))) is not None}
    if len(projections) < len(layers) or model.get_output_embeddings() is None:
        return {}
    for first in track(range(0, len(layers), _LAYERS), "Weighing layers"):
        disturbed = {index: _Disturbance(copy) for copy, index in enumerate(layers[first : first + _LAYERS], 1)}
        with contextlib.ExitStack() as hooks, evaluating(model):
            for index, hook in disturbed.items():
                hooks.enter_context(projections[index].register_forward_hook(hook))
            logits = model(input_ids=ids.repeat(1 + len(disturbed), 1).to(input_device(model)), use_cache=False).logits
        gains |= {index: gain(logits[0], logits[hook.copy], hook.energy) for index, hook in disturbed.items()}
    return gains


def disturbance(outputs: Tensor) -> Tensor:
    """An error [tokens, n] that moves each token's output halfway to another's, as attending to wrong keys would."""
    own = outputs[_SINK:]
    return nn.functional.pad((own.roll(len(own) // 2, 0) - own) / 2, (0, 0, _SINK, 0))


def gain(exact: Tensor, moved: Tensor, energy: float) -> float:
    """The KL for each unit of `energy`, between logits [tokens, vocabulary] without and with a disturbance."""
    exact, moved = (own[_SINK:].cpu().double().log_softmax(-1).clamp_min(-100) for own in (exact, moved))
    return max(float((exact.exp() * (exact - moved)).sum()), 0.0) / max(energy, 1e-30)


class _Disturbance:
    """A forward hook that disturbs one row of the batch, and records the error's energy."""

    def __init__(self, copy: int) -> None:
        self.copy, self.energy = copy, 0.0

    def __call__(self, _: nn.Module, inputs: Any, output: Tensor) -> None:
        error = disturbance(output[self.copy])
        self.energy = float(error.float().square().sum())
        output[self.copy] += error
