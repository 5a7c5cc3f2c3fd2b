"""Computing in float32 with weights that stay in 16 bits, for a CPU that has no room for a float32 copy."""

import functools
import itertools
from typing import Any

import torch
from torch import Tensor, nn

# Elements of a weight that are widened at once. With few tokens the copy is most of the work, so it stays in cache.
_TILE, _SMALL_TILE, _FEW_TOKENS = 2**22, 2**19, 64


def can_widen_at_use(model: Any) -> bool:
    """Whether nearly all weights are in plain layers. Those of fused experts are not."""
    plain = {module.weight for module in _plain_layers(model)}
    return sum(weight.numel() for weight in plain) >= 0.9 * sum(weight.numel() for weight in model.parameters())


def widen_at_use(model: Any) -> None:
    """Make the model compute what `model.float()` would, while its linear layers and embeddings keep their weights."""
    layers = _plain_layers(model)
    kept = {module.weight for module in layers}
    for tensor in itertools.chain(model.parameters(), model.buffers()):
        if tensor.is_floating_point() and tensor not in kept:
            tensor.data = tensor.data.float()
    for module in layers:
        if isinstance(module, nn.Linear):
            module.forward = functools.partial(_linear, module)  # type: ignore[method-assign]
        else:
            module.register_forward_hook(_widened)
    for part in [module for module in model.modules() if hasattr(module, "get_decoder")]:
        # transformers takes a model's dtype from its first parameter, and callers mean that of its activations.
        part.register_parameter("activations", nn.Parameter(torch.empty(0, dtype=torch.float32), requires_grad=False))


class _Product(torch.autograd.Function):
    """inputs·weightᵀ in float32, with no gradient for the weight. Autograd would keep every widened weight."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        ctx.weight = weight
        tiles = weight.split(_rows(inputs, weight))
        return torch.cat([nn.functional.linear(inputs, tile.float()) for tile in tiles], -1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Any, None]:
        rows = _rows(gradient, ctx.weight)
        tiles = zip(gradient.split(rows, -1), ctx.weight.split(rows), strict=True)
        return sum(part @ tile.float() for part, tile in tiles), None


def _plain_layers(model: Any) -> list[nn.Linear | nn.Embedding]:
    return [module for module in model.modules() if type(module) is nn.Linear or isinstance(module, nn.Embedding)]


def _rows(inputs: Tensor, weight: Tensor) -> int:
    return max(1, (_SMALL_TILE if inputs.shape[:-1].numel() < _FEW_TOKENS else _TILE) // weight.shape[1])


def _linear(module: nn.Linear, inputs: Tensor) -> Tensor:
    output = _Product.apply(inputs.float(), module.weight.detach())
    return output if module.bias is None else output + module.bias


def _widened(module: nn.Module, arguments: Any, output: Tensor) -> Tensor:
    return output.float()
