"""On which device each of a model's layers computes."""

from typing import Any

import torch

from oscar_kv.attention import require_path
from oscar_kv.errors import OscarError
from oscar_kv.models import decoder_of


def require_attention(path: str) -> None:
    """Stores are opened on first use, which is too late to learn that there is no GPU."""
    require_path(path)
    if path == "fused" and not torch.cuda.is_available():
        raise OscarError("The fused attention path needs an NVIDIA GPU, and PyTorch finds none. Use auto or torch.")


def layer_devices(model: Any) -> dict[int, torch.device]:
    """An offloaded layer has no weights at hand, but accelerate's hook knows where they will go."""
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


def named_device(device: Any) -> torch.device:
    """With its index, so that it compares equal to a tensor's."""
    try:
        if isinstance(device, str | int | torch.device) and not (probe := torch.empty(0, device=device)).is_meta:
            return probe.device
    except (RuntimeError, AssertionError, ImportError):
        pass
    raise OscarError(f"There is no device {device!r} here. Use cpu, or a GPU such as cuda:0.")
