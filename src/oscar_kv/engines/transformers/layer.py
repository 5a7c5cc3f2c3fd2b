"""One layer of the packed cache, as transformers sees it."""

from __future__ import annotations

import abc
import threading
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin

from oscar_kv.attention import Scoring, Store
from oscar_kv.cache.growing import GrowingCache
from oscar_kv.errors import OscarError

NOT_ROUTED = (
    "This model handles cached keys and values outside transformers' attention interface, or is not the one that the "
    "cache was made for. Use OscarCache(model, profile) with a supported model, and call it as model(...)."
)


class Handle:
    """What `update` returns for both keys and values: the new tokens, and the layer that has the rest."""

    __slots__ = ("layer", "new_keys", "new_values")

    def __init__(self, layer: RoutedLayer, keys: Tensor, values: Tensor) -> None:
        self.layer, self.new_keys, self.new_values = layer, keys, values

    def to(self, device: Any, non_blocking: bool = False) -> Handle:
        """Layers that share keys and values move them to each reader. Here the queries travel instead."""
        if isinstance(device, torch.dtype | Tensor):
            raise OscarError(NOT_ROUTED)
        return self

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(name) if name.startswith("__") else OscarError(NOT_ROUTED)

    def __getitem__(self, index: Any) -> NoReturn:
        raise OscarError(NOT_ROUTED)

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise OscarError(NOT_ROUTED)


class _Waiting(threading.local):
    handle: Handle | None = None


def take_latent() -> Handle | None:
    """The latent that this thread's last `update` was given."""
    handle, _waiting.handle = _waiting.handle, None
    return handle


_waiting = _Waiting()


class RoutedLayer(CacheLayerMixin):
    """A cache layer that computes attention itself, so `update` hands the model no cached keys and values."""

    is_sliding = False
    supports_early_init = False

    def __init__(self, latent: bool) -> None:
        super().__init__()
        self._latent = latent

    @abc.abstractmethod
    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring, chosen: Tensor | None) -> Tensor:
        """Attend from the new tokens: [batch, heads, tokens, D] to [batch, tokens, heads, D].

        With sparse attention, `chosen` [batch, tokens, k] has each one's columns.
        """

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        """With MLA the model expands the returned tensors, so the handle waits for `take_latent`."""
        if not self._latent:
            return (handle := Handle(self, key_states, value_states)), handle
        _waiting.handle = Handle(self, value_states, key_states)
        return key_states, value_states

    def get_max_length(self) -> int:
        return -1


class PackedLayer(RoutedLayer):
    is_croppable = True

    def __init__(
        self, index: int, cache: GrowingCache, latent: bool, stepwise: bool, window_dtype: torch.dtype | None
    ) -> None:
        """Without `window_dtype`, the windows take that of the values."""
        super().__init__(latent)
        self.index, self.cache = index, cache
        self._stepwise, self._window_dtype = stepwise, window_dtype

    @property
    def store(self) -> Store:
        return self.cache.store(self.index)

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        spec = self.cache.spec.layers[self.index]
        sizes = [(spec.kv_heads, side.head_dim) for side in spec.sides]
        if [key_states.shape[1::2], value_states.shape[1::2]] != sizes:
            raise OscarError(
                f"Layer {self.index} has keys {list(key_states.shape)} and values {list(value_states.shape)}, not the "
                f"{spec.kv_heads} heads of sizes {sizes[0][1]} and {sizes[1][1]} that its config gives. "
                "Use transformers' own cache for this model."
            )
        self.cache.allocate(self.index, value_states.device, self._window_dtype or value_states.dtype)
        self.is_initialized = True

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring, chosen: Tensor | None) -> Tensor:
        """It stores the new tokens too."""
        if torch.is_autocast_enabled(kind := values.device.type):
            with torch.autocast(kind, enabled=False):  # the store chooses its own precision
                return self.attend(queries, keys, values, scoring, chosen)
        step, (size, heads, columns, _) = self.cache.layout.step, queries.shape
        if step is None or (size, columns) != (len(step.after), step.columns):
            raise OscarError(NOT_ROUTED)
        if self.index in step.attended:
            if self.index not in self.cache.spec.shared:
                raise OscarError(NOT_ROUTED)
            if queries.device != values.device:
                return self.attend(queries.to(values.device), keys, values, scoring, chosen).to(queries.device)
        self._place(keys, values)
        if queries.dtype != values.dtype or keys.dtype != values.dtype:  # under autocast, RoPE widens them
            queries, keys = queries.to(values.dtype), keys.to(values.dtype)
        tokens = _by_token(queries), _by_token(keys), _by_token(values)
        output = self.cache.attend(self.index, *tokens, scoring, stepwise=self._stepwise, chosen=chosen)
        return output.to(values.dtype).view(size, columns, heads, -1)

    def write(self, keys: Tensor, values: Tensor) -> None:
        """Store unpadded new tokens [batch, KV heads, tokens, D] without computing attention."""
        self._place(keys, values)
        self.cache.write(self.index, _by_token(keys).contiguous(), _by_token(values).contiguous())

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.cache.layout.columns + query_length, 0

    def get_seq_length(self) -> int:
        columns, step = self.cache.layout.columns, self.cache.layout.step
        return columns + (step.columns if step is not None and self.index in step.attended else 0)

    def offload(self) -> NoReturn:
        raise OscarError('OscarCache cannot be offloaded layer by layer. Use cache.to("cpu") between calls.')

    prefetch = offload

    def _place(self, keys: Tensor, values: Tensor) -> None:
        if (windows := self.cache.window_buffers.get(self.index)) is None:
            return self.lazy_initialization(keys, values)
        served = self.cache.spec.layers[self.index].dtype, torch.float32  # a float32 model reads any saved windows
        if windows.device != values.device or values.dtype not in served:
            raise OscarError("The model's device or dtype changed after the cache was filled. Call cache.reset().")


def _by_token(states: Tensor) -> Tensor:
    """[batch, heads, tokens, D] to [batch·tokens, heads, D]."""
    return states.squeeze(2) if states.shape[2] == 1 else states.transpose(1, 2).flatten(0, 1)
