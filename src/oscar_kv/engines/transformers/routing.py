"""Routing a model's attention to the cache. A sliding layer's goes on to the model's own implementation."""

import contextlib
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers import Cache
from transformers.cache_utils import CacheLayerMixin

from oscar_kv.engines.transformers.layer import NOT_ROUTED, Handle, RoutedLayer, take_latent
from oscar_kv.engines.transformers.masks import NOT_CAUSAL, require_causal
from oscar_kv.errors import OscarError
from oscar_kv.models import is_sparse
from oscar_kv.models.intercept import Interceptor, chosen_of, scoring_of
from oscar_kv.models.latent import Expansion


class RoutedCache(Cache):
    """A cache whose full-attention layers compute attention themselves.

    A forward pass calls `_enter`, then `_plan` before its first layer, then `_exit`.
    """

    _masking_ours = False  # whether the mask that transformers is making is for those layers
    _hidden_by: int | None = None  # the id of the module that leaves it out of its output
    _index_keys: dict[int, Tensor]  # a sparse model's own [batch, columns, D], by layer; never written in place
    max_cache_len = -1  # no limit; PEFT asks every cache but a DynamicCache

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        # transformers 5.17 asks for layer 0 even if that is linear, and means the first attention layer.
        layer = next((layer for layer in self.layers[layer_idx:] if isinstance(layer, CacheLayerMixin)), None)
        self._masking_ours = isinstance(layer, RoutedLayer)
        return super().get_mask_sizes(query_length, layer_idx)

    def update_indexer(self, keys: Tensor, layer_idx: int) -> Tensor:
        """Add a layer's new index keys [batch, tokens, D], and return all. transformers calls this before 5.27."""
        old = self._index_keys.get(layer_idx, keys[:, :0]).to(keys)
        self._index_keys[layer_idx] = torch.cat([old, keys.detach()], 1)
        return self._index_keys[layer_idx]

    def update_compressed_states(self, keys: Tensor, layer_idx: int, counts: Tensor, q_len: int) -> Tensor:
        """As `update_indexer`, but with each sequence's real tokens first. `counts` is a running sum of the mask.

        Such a model makes no other mask, so this is where its pass is planned.
        """
        real = counts.diff() > 0
        self._plan(len(real), q_len, real)
        if real.all():
            return self.update_indexer(keys, layer_idx)
        every = self.update_indexer(
            keys.take_along_dim((real[:, -q_len:, None].cumsum(1) - 1).clamp_min(0), 1), layer_idx
        )
        return every.take_along_dim(real.argsort(dim=1, descending=True, stable=True)[..., None], 1)

    def _generating(self, model: Any, arguments: dict[str, Any]) -> contextlib.AbstractContextManager[None]:
        """Around a `generate` that goes on from this cache."""
        return contextlib.nullcontext()

    def _stepper(self, model: Any, settings: Any, prompt: int, inputs: dict[str, Any]) -> Callable[..., Any]:
        """What `generate`'s loop should call in place of the model."""
        return model

    def _hold_prefix(self, prefix: Cache, dtype: torch.dtype) -> None:
        """Start with the content of a native cache."""
        raise OscarError(f"A {type(self).__name__} cannot take the keys and values of another cache.")

    def _enter(self, module: nn.Module, arguments: dict[str, Any]) -> None:
        """The model, or one of its inner models, is about to run."""

    def _plan(self, batch_size: int, q_len: int, attention_mask: Tensor | None) -> None:
        """The pass adds `q_len` tokens to each sequence. The mask is [batch_size, cached tokens + q_len]."""

    def _exit(self, module: nn.Module, succeeded: bool) -> None:
        """The module that `_enter` was given has returned or raised."""


def cache_among(args: tuple[Any, ...], kwargs: dict[str, Any]) -> RoutedCache | None:
    return next((value for value in (*kwargs.values(), *args) if isinstance(value, RoutedCache)), None)


def refuse_compiling() -> None:
    if torch.compiler.is_compiling():
        torch._dynamo.graph_break()  # or the compiler would take the error for a reason to skip this function
        raise OscarError("OscarCache does not run under torch.compile. Call the model that was not compiled.")


class Router(Interceptor):
    """The attention and mask functions of one forward pass with this cache."""

    def __init__(self, cache: RoutedCache) -> None:
        self.cache = cache

    def mask(self, native: str, **arguments: Any) -> Any:
        """Full-attention layers get an empty 4D mask, which models pass on untouched."""
        take_latent()  # of a pass that failed
        size, q_len, window = arguments["batch_size"], arguments["q_length"], arguments.get("local_size")
        if self.cache._masking_ours:
            self.cache._masking_ours = False
            slides = window is not None and window < arguments["kv_length"]
            if slides and getattr(arguments.get("config"), "layer_types", None):
                return None  # some models make a sliding mask though no layer slides
            require_causal(arguments)
            self.cache._plan(size, q_len, arguments.get("attention_mask"))
            if is_sparse(arguments["config"]):
                return super().mask("sdpa", **arguments)  # the indexer reads it
            return torch.empty(size, 1, q_len, 0, dtype=torch.bool, device=arguments["device"])
        # Gemma 4 drops queries before its shared layers, and checks for a skipped mask only under the name "sdpa".
        if q_len > 1 and getattr(arguments.get("config"), "num_kv_shared_layers", None):
            arguments["allow_is_causal_skip"] = False
        return super().mask(native, **arguments)

    def attention(self, native: str, module: Any, *args: Any, **options: Any) -> tuple[Tensor, Tensor | None]:
        query, key, value, *rest = args
        expansion = None
        if (latent := take_latent()) is not None:
            expansion, key, value = Expansion.of(module, value, latent.new_values), latent, latent
        if not isinstance(key, Handle):
            return super().attention(native, module, *args, **options)
        refuse_compiling()  # where only the layers were compiled
        if len(rest) > 1 or value is not key:
            raise OscarError(NOT_ROUTED)
        mask = rest[0] if rest else options.get("attention_mask")
        chosen = chosen_of(module, options)
        if chosen is None and mask is None:
            raise OscarError(NOT_CAUSAL)
        if chosen is None and (not isinstance(mask, Tensor) or mask.numel()):
            raise OscarError("OscarCache cannot apply a prepared mask. Pass a 2D attention_mask of ones and zeros.")
        if options.get("dropout"):
            raise OscarError("OscarCache is for inference, and attention dropout is on. Call model.eval().")
        if options.get("position_bias") is not None or options.get("is_causal") is False:
            raise OscarError(
                "OscarCache supports neither position biases nor non-causal attention. Use transformers' own cache."
            )
        scoring = scoring_of(query, options)
        query = query if expansion is None else expansion.absorb(query)
        # A layer that reads another's keys and values may ask for its last tokens only.
        if (skipped := key.new_keys.shape[2] - query.shape[2]) > 0:
            query = torch.nn.functional.pad(query, (0, 0, skipped, 0))
        if torch.is_grad_enabled() and (query.requires_grad or key.new_values.requires_grad):
            output = _WithoutGradient.apply(key.layer, query, key.new_keys, key.new_values, scoring, chosen)
        else:
            output = key.layer.attend(query, key.new_keys, key.new_values, scoring, chosen)
        output = output if expansion is None else expansion.restore(output)
        return output[:, skipped:] if skipped > 0 else output, None


class _WithoutGradient(torch.autograd.Function):
    """Lets callers forget `no_grad`, but not train on gradients that leave attention out."""

    @staticmethod
    def forward(ctx: Any, layer: Any, *arguments: Any) -> Tensor:
        return layer.attend(*arguments)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> NoReturn:
        raise OscarError("No gradient flows through OscarCache. Call model.train(), and pass no such cache.")
