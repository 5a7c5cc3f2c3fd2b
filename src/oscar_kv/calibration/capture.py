"""Run a model and watch the queries, keys and values that reach its attention, after norms and RoPE."""

import contextlib
import contextvars
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from oscar_kv.attention import Scoring
from oscar_kv.errors import OscarError
from oscar_kv.models import attention_layers


@dataclass(frozen=True, eq=False)
class Activations:
    """One sequence in one layer. Tensors are float32 [heads, tokens, D]."""

    layer: int
    queries: Tensor
    keys: Tensor
    values: Tensor
    scoring: Scoring
    module: nn.Module | None = None  # the layer's attention, where there is a model
    output: Tensor | None = None


Observer = Callable[[Activations], None]
_observer: contextvars.ContextVar[tuple[set[int], Observer] | None] = contextvars.ContextVar("observer", default=None)


@contextlib.contextmanager
def evaluating(model: Any) -> Iterator[None]:
    """No dropout and no gradients inside; afterwards each module has its own mode back."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training


def watch(model: Any, ids: Tensor, observer: Observer, *, offset: int = 0) -> None:
    """Prefill ids [tokens] at positions from `offset` on, and show `observer` each full-attention layer."""
    text, unseen = model.config.get_text_config(decoder=True), set(attention_layers(model.config))
    plain = getattr(model, "_supports_sdpa", False) and not getattr(text, "attn_logit_softcapping", None)
    backend = "sdpa" if plain else "eager"
    name, before = f"oscar_kv_watch_{backend}", text._attn_implementation
    AttentionInterface.register(name, _attention(backend))
    AttentionMaskInterface.register(name, AttentionMaskInterface()[backend])
    ids = ids[None].to(model.device)
    token = _observer.set((unseen, observer))
    try:
        text._attn_implementation = name
        with evaluating(model):
            positions = torch.arange(offset, offset + ids.shape[1], device=ids.device)[None]
            model(input_ids=ids, position_ids=positions, use_cache=False, logits_to_keep=1)
    finally:
        text._attn_implementation = before
        _observer.reset(token)
    if unseen:
        raise OscarError(
            f"Layer {min(unseen)} of this {text.model_type} model does not use transformers' attention interface, "
            "so its keys cannot be seen. Use a supported model family."
        )


def _attention(backend: str) -> Callable[..., Any]:
    def attend(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
        if backend == "eager":
            stock = sys.modules[type(module).__module__].eager_attention_forward
        else:
            stock = AttentionInterface()[backend]
        result = stock(module, query, key, value, *args, **kwargs)
        unseen, observer = _observer.get() or (set(), None)
        if observer and (layer := getattr(module, "layer_idx", -1)) in unseen:
            unseen.remove(layer)
            scale = kwargs.get("scaling") or query.shape[-1] ** -0.5
            scoring = Scoring(scale, kwargs.get("softcap"), kwargs.get("s_aux"))
            rows = query[0].float(), key[0].float(), value[0].float()
            observer(Activations(layer, *rows, scoring, module, result[0][0].transpose(0, 1).float()))
        return result

    return attend
