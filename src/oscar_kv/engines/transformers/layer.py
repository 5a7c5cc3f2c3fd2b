"""One packed layer of the cache."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin

from oscar_kv.attention import DecodeBatch, LayerSpec, Scoring, Store, open_store
from oscar_kv.cache.layout import Layout, Moves, Step
from oscar_kv.codec import LayerCodec
from oscar_kv.errors import OscarError

NOT_ROUTED = (
    "This model handles cached keys and values outside transformers' attention interface, or is not the one that the "
    "cache was made for. Use OscarCache(model, profile) with a supported model, and call it as model(...)."
)


class PackedLength(int):
    """A mask's number of keys. It tells the mask function, which never sees the cache, whose mask it is making."""

    layout: Layout


class Attending(Protocol):
    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor: ...


class Handle:
    """What `update` returns for both keys and values: the new tokens, and the layer that has the rest."""

    __slots__ = ("layer", "new_keys", "new_values")

    def __init__(self, layer: Attending, keys: Tensor, values: Tensor) -> None:
        self.layer, self.new_keys, self.new_values = layer, keys, values

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(name) if name.startswith("__") else OscarError(NOT_ROUTED)

    def __getitem__(self, index: Any) -> NoReturn:
        raise OscarError(NOT_ROUTED)

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise OscarError(NOT_ROUTED)


class PackedLayer(CacheLayerMixin):
    is_sliding = False
    is_croppable = True
    supports_early_init = False

    def __init__(self, index: int, layout: Layout, codec: LayerCodec, settings: dict[str, Any], stepwise: bool) -> None:
        """`settings` are arguments of `create_store`; the dtype and the device default to the values'."""
        super().__init__()
        self.index, self.layout = index, layout
        self._codec, self._settings, self._stepwise = codec, settings, stepwise
        self.store: Store | None = None  # made on first use: only then is an offloaded layer's device known

    def __deepcopy__(self, memo: dict[int, Any]) -> PackedLayer:
        twin = copy.copy(self)
        twin.layout = copy.deepcopy(self.layout, memo)
        if self.store is not None:
            twin.store = copy.copy(self.store)  # shares the profile's matrices and the compiled kernels
            with torch.inference_mode(False):
                twin.store.borrow(self.store.pool.clone(), self.store.rows.clone())
        return twin

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        settings: dict[str, Any] = {"dtype": value_states.dtype, "device": value_states.device} | self._settings
        with torch.inference_mode(False):
            spec = LayerSpec(self._codec, settings["kv_heads"], settings["windows"], settings["dtype"])
            self.store = open_store(spec, *spec.allocate(0, 0, settings["device"]), settings["path"])
        self.is_initialized, self._dtype = True, value_states.dtype

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Handle, Handle]:
        handle = Handle(self, key_states, value_states)
        return handle, handle

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        """Store the new tokens and attend from them: [batch, heads, tokens, D] to [batch, tokens, heads, D]."""
        if torch.is_autocast_enabled(kind := values.device.type):
            with torch.autocast(kind, enabled=False):  # the store chooses its own precision
                return self.attend(queries, keys, values, scoring)
        layout, step = self.layout, self.layout.step
        size, heads, columns, head_dim = queries.shape
        if step is None or self.index in step.attended or (size, columns) != (len(step.after), step.columns):
            raise OscarError(NOT_ROUTED)
        store = self._store_for(keys, values)
        step.attended.add(self.index)
        if not step.spans:
            return values.new_zeros(size, columns, heads, head_dim)
        self._grow(store)
        step.page_moves.apply(store.pool)
        batch, real = layout.batch(step, values.device)
        if queries.dtype != values.dtype or keys.dtype != values.dtype:  # under autocast, RoPE widens them
            queries, keys = queries.to(values.dtype), keys.to(values.dtype)
        if columns == 1:
            tokens = queries.squeeze(2), keys.squeeze(2), values.squeeze(2)
        else:
            tokens = _by_token(queries), _by_token(keys), _by_token(values)
        if real is not None:
            tokens = tokens[0][real], tokens[1][real], tokens[2][real]
        if isinstance(batch, DecodeBatch):
            output = store.decode(*tokens, batch, scoring)
        else:
            output = (store.prefill_stepwise if self._stepwise else store.prefill)(*tokens, batch, scoring)
        if real is not None:
            output = output.new_zeros(size * columns, heads, head_dim).index_copy_(0, real, output)
        return output.view(size, columns, heads, head_dim)

    def write(self, step: Step, keys: Tensor, values: Tensor) -> None:
        """Store one unpadded sequence's new tokens [1, KV heads, tokens, D], from which nothing attends."""
        store = self._store_for(keys, values)
        self._grow(store)
        batch, _ = self.layout.batch(step, values.device)
        spans = batch.as_prefill() if isinstance(batch, DecodeBatch) else batch
        store.write(_by_token(keys).contiguous(), _by_token(values).contiguous(), spans)

    def fork(self, rows: Moves) -> None:
        if self.store is not None:
            self._grow(self.store)
            rows.apply(self.store.rows)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        length = PackedLength(self.layout.columns + query_length)
        length.layout = self.layout
        return length, 0

    def get_seq_length(self) -> int:
        step = self.layout.step
        return self.layout.columns + (step.columns if step is not None and self.index in step.attended else 0)

    def get_max_length(self) -> int:
        return -1

    def reset(self) -> None:
        if (store := self.store) is not None:
            with torch.inference_mode(False):
                store.borrow(store.pool[:0].clone(), store.rows[:0].clone())

    def offload(self) -> NoReturn:
        raise OscarError("OscarCache cannot be offloaded. Keep it on the model's devices.")

    prefetch = offload

    def _store_for(self, keys: Tensor, values: Tensor) -> Store:
        if self.store is None or self._dtype != values.dtype or self.store.pool.device != values.device:
            if self.layout.columns:
                raise OscarError("The model's device or dtype changed after the cache was filled. Call cache.reset().")
            self.lazy_initialization(keys, values)
        store = self.store
        assert store is not None
        if keys.shape != values.shape or keys.shape[1::2] != (store.kv_heads, store.head_dim):
            raise OscarError(
                f"Layer {self.index} has keys {list(keys.shape)} and values {list(values.shape)}, not "
                f"{store.kv_heads} heads of size {store.head_dim} each. Use a model whose layers have one shape."
            )
        return store

    def _grow(self, store: Store) -> None:
        pages, rows = self.layout.pages - len(store.pool), self.layout.rows - len(store.rows)
        if rows > 0 or pages > 0:
            with torch.inference_mode(False):  # or the cache could never be written outside that mode
                more = store.spec.allocate(max(pages, 0), max(rows, 0), store.pool.device)
                pairs = zip((store.pool, store.rows), more, strict=True)
                store.borrow(*(torch.cat([old, new]) if len(new) else old for old, new in pairs))


def _by_token(states: Tensor) -> Tensor:
    return states.transpose(1, 2).flatten(0, 1)


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)
