"""Whether vLLM's loaded model may have its values folded. Each attention block runs once, without its attention."""

import contextlib
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from oscar_kv.engines.vllm import upstream
from oscar_kv.models import readers
from oscar_kv.serving.value_path import ValuePath

_TOKENS = 16
_UNUSED = {"attention_mask", "cache", "past_key_values", "position_ids"}  # by transformers' blocks inside vLLM
_LARGE = 4096  # the made-up attention output's size before `ValuePath` scales it back, so that a clamp would show


def why_not_foldable(config: upstream.VllmConfig, blocks: Mapping[int, Any], device: torch.device) -> str | None:
    """`blocks` hold the packed layers. Their projections are rewritten in place, so they must be this process's own."""
    if config.model_config.use_mla:
        return "the latent serves as keys too"
    if readers(config.model_config.hf_config):
        return "later layers read these values too"
    if config.model_config.enable_sleep_mode or config.weight_transfer_config is not None:
        return "new weights may be loaded"
    if config.lora_config is not None:
        return "LoRA adapters add to the projections"
    if config.offload_config.uva.cpu_offload_gb or config.offload_config.prefetch.offload_group_size:
        return "weights are offloaded"
    if config.load_config.load_format not in ("auto", "hf", "safetensors", "pt", "dummy"):
        return "weights may be shared"
    draw, model = torch.Generator().manual_seed(0), config.model_config
    hidden = torch.randn(_TOKENS, model.get_hidden_size(), generator=draw, device="cpu").to(device, model.dtype)
    reasons = []
    for index, block in blocks.items():  # all of them, as other ranks may wait in a block's collectives
        try:
            if not _is_direct(block, hidden):
                reasons.append(f"layer {index} does more with its values than attend to them")
        except Exception as error:  # any model's code runs here, outside a step
            reasons.append(f"layer {index} could not be run alone: {error!r:.100}")
    return reasons[0] if reasons else None


@torch.inference_mode()
def _is_direct(block: Any, hidden: Tensor) -> bool:
    """Whether `block` attends once, over its projected values, and returns only its output projection's result."""
    layer = block.attn
    path, attended, projected = ValuePath(block, layer.num_kv_heads * layer.head_size_v), [], []

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        made_up = torch.linspace(-_LARGE, _LARGE, _TOKENS * layer.num_heads * layer.head_size_v, device=hidden.device)
        attended.append(output := made_up.to(hidden.dtype).view(_TOKENS, -1))
        path.see(value, output)
        return output

    if path.values is None or path.output is None:
        return False
    with contextlib.ExitStack() as hooks:
        layer.forward = attend
        hooks.callback(delattr, layer, "forward")
        path.hook(hooks)
        hooks.enter_context(path.output.register_forward_hook(lambda _, __, out: projected.extend(_tensors(out))))
        returned = _tensors(block(**_arguments(block, hidden)))
    is_alone = len(attended) == len(returned) == 1 and bool(projected)
    return path.is_direct and is_alone and returned[0].data_ptr() == projected[0].data_ptr()


def _arguments(block: Any, hidden: Tensor) -> dict[str, Any]:
    """For vLLM's own blocks or for transformers'. Any other argument might bring values from elsewhere."""
    names = inspect.signature(block.forward).parameters.keys() - {"kwargs"}
    given: dict[str, Any] = {"hidden_states": hidden, "positions": torch.arange(_TOKENS, device=hidden.device)}
    if "position_embeddings" in names:
        angles = hidden.new_zeros(1, _TOKENS, block.attn.head_size)
        given = {"hidden_states": hidden[None], "position_embeddings": (angles.cos(), angles)}
        given |= dict.fromkeys(names & _UNUSED)
    if unknown := names - given.keys():
        raise TypeError(f"it takes {min(unknown)}")
    return given


def _tensors(result: Any) -> list[Tensor]:
    return [part for part in (result if isinstance(result, tuple) else [result]) if part is not None]
