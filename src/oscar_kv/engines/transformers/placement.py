"""On which device each of a model's layers computes."""

from typing import Any

import torch

from oscar_kv.attention import require_path
from oscar_kv.errors import OscarError
from oscar_kv.models import decoder_of
from oscar_kv.models.loading import named_device


def require_attention(path: str) -> None:
    """Refuse an attention path that cannot run here. Stores would notice only in the first forward pass."""
    require_path(path)
    if path == "fused" and not torch.cuda.is_available():
        raise OscarError("The fused attention path needs an NVIDIA GPU, and PyTorch finds none. Use auto or torch.")


def layer_devices(model: Any) -> dict[int, torch.device]:
    """The device that computes each layer. For an offloaded layer, accelerate's hook names it."""
    count = model.config.get_text_config(decoder=True).num_hidden_layers
    found = dict.fromkeys(range(count), model.device)
    for module in decoder_of(model).modules():
        if getattr(module, "layer_idx", None) in found:
            for part in module.modules():
                if (weight := next(part.parameters(recurse=False), None)) is not None:
                    hooked = getattr(getattr(part, "_hf_hook", None), "execution_device", None)
                    found[module.layer_idx] = named_device(weight.device if hooked is None else hooked)
                    break
    return found
