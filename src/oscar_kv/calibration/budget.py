"""Which layers' keys and values deserve 4 bits, for `paper` with a budget.

A few layers cause most of the divergence, and the size of their error does not show which: what counts is what the
rest of the model makes of it. So this asks the gradient. With next tokens drawn from the model's own predictions,
g the gradient of their log-probability at an attention output and Δ that output's error, KL ≈ E[(g·Δ)²]/2.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from oscar_kv.calibration.capture import Activations, kept_logits, watching
from oscar_kv.calibration.fit import LayerSide
from oscar_kv.calibration.replay import fitting_windows, replays, rounding_errors
from oscar_kv.codec import SIDES, Codec
from oscar_kv.errors import OscarError
from oscar_kv.models import input_device


def divergences(
    model: Any, sequences: Iterable[Tensor], codecs: Mapping[LayerSide, Codec], seed: int
) -> dict[LayerSide, float]:
    """The KL divergence, summed over tokens, that each codec would cause by itself."""
    found, generator = dict.fromkeys(codecs, 0.0), torch.Generator().manual_seed(seed)
    for ids in sequences:
        for seen, gradient in _gradients(model, ids, generator):
            keys, values = (
                rounding_errors(codecs[seen.layer, side], vectors)
                for side, vectors in zip(SIDES, (seen.keys, seen.values), strict=True)
            )
            slopes = gradient[0].transpose(0, 1).float().unflatten(0, (len(keys), -1))
            for tile in replays(seen, fitting_windows(len(ids))):
                for side, moved in zip(SIDES, (tile.output_error(keys), tile.output_error(None, values)), strict=True):
                    effects = (moved * slopes[:, :, tile.positions]).sum((0, 1, 3))
                    found[seen.layer, side] += float(effects.square().sum()) / 2
    return found


def _gradients(model: Any, ids: Tensor, generator: torch.Generator) -> list[tuple[Activations, Tensor]]:
    """Each layer's activations on ids [tokens], and the loss's gradient [1, tokens, heads, D] at its output."""
    layers: list[Activations] = []
    # The graph starts at the embeddings, so it exists with frozen weights too; no weight receives a gradient.
    start = model.get_input_embeddings().register_forward_hook(lambda _, ids, output: output.detach().requires_grad_())
    try:
        with torch.inference_mode(False), start, watching(model, layers.append), torch.enable_grad():
            first = min(fitting_windows(len(ids)).size, len(ids) - 1)
            inputs, count = ids[None].to(input_device(model)).clone(), len(ids) - first
            output = model(input_ids=inputs, use_cache=False, logits_to_keep=kept_logits(model, count))
            logits = output.logits[0, -count:].float()
            totals = logits.detach().softmax(-1).cumsum(-1)
            draws = torch.rand(len(logits), 1, generator=generator).to(totals) * totals[:, -1:]
            drawn = torch.searchsorted(totals, draws)[:, 0]
            loss = torch.nn.functional.cross_entropy(logits, drawn, reduction="sum")
            gradients = torch.autograd.grad(loss, [seen.output for seen in layers if seen.output is not None])
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        cause = " ".join(str(error).split())[:200].rstrip(".")
        raise OscarError(
            f"A bit budget needs the model's gradients, which failed: {cause}. "
            "Calibrate unquantized weights, or leave the budget out."
        ) from error
    return list(zip(layers, gradients, strict=True))
