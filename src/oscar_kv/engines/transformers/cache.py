"""The cache that users pass to a transformers model."""

import contextlib
import copy
import dataclasses
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache

from oscar_kv import defaults
from oscar_kv.attention import Windows
from oscar_kv.cache import snapshot
from oscar_kv.cache.file import read_snapshot, write_snapshot
from oscar_kv.cache.growing import GrowingCache
from oscar_kv.cache.spec import CacheSpec
from oscar_kv.engines.transformers import checks, generation, positions, states
from oscar_kv.engines.transformers.checks import checked_profile, identity_of, require_fit, require_pass, unwrapped
from oscar_kv.engines.transformers.exact import Prefix
from oscar_kv.engines.transformers.folding import fold_model, require_same_fold
from oscar_kv.engines.transformers.graphs import Decoder
from oscar_kv.engines.transformers.layer import NOT_ROUTED, PackedLayer
from oscar_kv.engines.transformers.masks import padding_of
from oscar_kv.engines.transformers.patches import attach
from oscar_kv.engines.transformers.placement import layer_devices, named_device
from oscar_kv.engines.transformers.reuse import OTHER_WEIGHTS, columns_to_keep
from oscar_kv.engines.transformers.routing import RoutedCache
from oscar_kv.errors import OscarError
from oscar_kv.models import attention_layers, readers
from oscar_kv.models.state import state_of
from oscar_kv.models.weights import WeightsRecord
from oscar_kv.profile import Profile
from oscar_kv.resolve import ProfileRequest, cached_name
from oscar_kv.tensor_file import PathLike

_setup_lock = threading.Lock()  # so that two threads cannot both fold one model


class OscarCache(RoutedCache):
    """A packed KV cache for `model(...)` and `model.generate(...)`.

    Args:
        model: a decoder-only transformers model. It behaves as before with any other cache.
        profile: from `calibrate` or `load_profile`. By default the model's cached profile, calibrated on first use.
        tokenizer: for that calibration, if the model's name does not lead to it.
        bits: that calibration's budget, from 1.5 to 4 bits an element. Each budget has its own cached profile.
        sink: how many of a sequence's first tokens attention reads exactly.
        recent: how many of its latest tokens attention reads exactly.
        window_bits: 16 keeps those tokens in the model's dtype. 8 rounds them as the servers do by default.
        attention: "fused" (NVIDIA GPUs), "torch" (plain PyTorch), or "auto": the kernels of each layer's device.
        fold_values: apply the values' matrices to the model's weights, in place, to save work at every step.
    """

    layers: list[Any]
    _stepwise = False
    _window_dtype: torch.dtype | None = None  # the model's, unless a subclass says otherwise

    def __init__(
        self,
        model: Any,
        profile: Profile | None = None,
        *,
        tokenizer: Any = None,
        bits: float | None = None,
        sink: int = defaults.SINK,
        recent: int = defaults.RECENT,
        window_bits: int = 16,
        attention: str = "auto",
        fold_values: bool = False,
    ) -> None:
        model = unwrapped(model)
        windows = Windows(sink, recent, bits=window_bits)
        profile = checked_profile(model, profile, tokenizer, attention, sink, recent, bits)
        with _setup_lock:
            self._model, fold, self._identity = state_of(model).token, state_of(model).fold, identity_of(model)
            indices, shared = attention_layers(model.config), readers(model.config).values()
            spec = CacheSpec.of(profile, self._identity, indices, windows=windows, dtype=model.dtype, shared=shared)
            if fold:
                require_same_fold(fold, profile)
            attach(model)
            if fold_values and not fold:
                fold = fold_model(model, self._identity, profile)
        self._fold = fold and fold.token
        layers = DynamicCache(config=model.config).layers
        self._fresh = {index: copy.deepcopy(layer) for index, layer in enumerate(layers) if index not in spec.layers}
        self._running: int | None = None  # the outermost module of the pass under way
        self._arriving: Tensor | None = None  # the ids of the pass under way
        self._undo: Self | None = None  # the cache before `generate` rolled it back, until the first pass
        self._weights: WeightsRecord | None = None  # as they were in the first pass
        self._source = weakref.ref(model)
        self._moved = self._in_generate = False
        self._recorded = False  # during a CUDA graph's capture, which would keep the length as a constant
        self._shift: positions.Shift | None = positions.Shift()
        super().__init__(layers=layers)
        self._hold(GrowingCache(spec.with_folded_values() if fold else spec, attention))

    @classmethod
    def load(
        cls,
        path: PathLike,
        model: Any,
        profile: Profile | None = None,
        *,
        tokenizer: Any = None,
        bits: float | None = None,
        attention: str = "auto",
        fold_values: bool = False,
    ) -> Self:
        """A cache from `save`, on the model's devices. It needs the weights and the profile that filled it."""
        model = unwrapped(model)
        return cls._restored(
            read_snapshot(path), model, profile, tokenizer, bits, attention=attention, fold_values=fold_values
        )

    def save(self, path: PathLike) -> None:
        """Write one safetensors file, atomically."""
        self._packed.require_whole()
        if not self._packed.layout.columns:
            raise OscarError(
                "This cache holds no tokens, so there is nothing to save. Let the model read a text first."
            )
        if (model := self._source()) is not None and not self._has_its_weights(model):
            raise OscarError(OTHER_WEIGHTS)
        saved = snapshot.export(self._packed, self._identity, states.export(self._native_layers(), self._index_keys))
        write_snapshot(dataclasses.replace(saved, digests=None if model is None else checks.digests_of(model)), path)

    def fork(self) -> Self:
        """A cache that goes on independently from the same tokens. The two share their packed history."""
        self._packed.require_whole()
        twin = object.__new__(type(self))
        twin.__dict__ = self.__dict__ | {"_undo": None, "_in_generate": False}
        twin.layers = [states.copied(old) if index in self._fresh else None for index, old in enumerate(self.layers)]
        twin._hold(self._packed.fork())
        return twin

    def to(self, device: Any) -> Self:
        """Move this cache, and none of its forks. Given a model, each layer goes where that model computes it."""
        # accelerate moves whatever a layer is given, if it has a `to`, and not all of its hooks heed `skip_keys`.
        if sys._getframe(1).f_globals.get("__name__", "").startswith("accelerate."):
            return self
        self._packed.require_whole()
        indices = range(len(self.layers))
        devices = (
            layer_devices(unwrapped(device))
            if isinstance(device, nn.Module)
            else dict.fromkeys(indices, named_device(device))
        )
        native = {index: states.copied(layer, devices[index]) for index, layer in self._native_layers().items()}
        if any(devices[index] != held for index, held in self._packed.devices.items()):
            self._packed.move(devices)
        if self._packed.layout.columns:
            self.layers, self._moved = [native.get(index, self.layers[index]) for index in indices], True
        return self

    def __repr__(self) -> str:
        return f"{type(self).__name__}(length={self._packed.layout.columns}, nbytes={self.nbytes})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = self.fork()
        twin._packed.move(self._packed.devices)  # to a pool of its own
        return twin

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        # Its layout may change between releases, and on a GPU it holds addresses.
        raise OscarError(
            "An OscarCache cannot be pickled or copied shallowly. Use cache.save, cache.fork or copy.deepcopy."
        )

    @property
    def nbytes(self) -> int:
        """What it keeps alive: pages, shared or not, exact windows, and the model's native states and index keys."""
        return states.held_bytes(self._native_layers().values(), *self._index_keys.values()) + self._packed.nbytes

    @property
    def _index_keys(self) -> dict[int, Tensor]:  # type: ignore[override]
        return self._packed.index_keys

    def get_seq_length(self, layer_idx: int = 0) -> int:
        if self._recorded:
            raise OscarError("it computes with the cache's length on the host")
        return super().get_seq_length(layer_idx)

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return super().get_seq_length(layer_idx)  # for the mask, which packed layers never build

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        if self._running is None:  # no hook has seen this pass, and sliding and linear layers would take its tokens
            raise OscarError(
                "This model is not the one that the cache was made for, or its hooks were skipped or removed by "
                "oscar_kv.disable. Make a new OscarCache for it, and call it as model(...)."
            )
        return super().get_mask_sizes(query_length, layer_idx)

    def reset(self) -> None:
        """Forget every token and free the memory, but for pages that forks still use."""
        self._packed.clear()
        self._running, self._weights, self._shift = None, None, positions.Shift()
        for index, fresh in self._fresh.items():  # in transformers 5.17, their own `reset` keeps their tensors
            self.layers[index] = copy.deepcopy(fresh)

    def crop(self, tokens_to_remove: int) -> None:
        """Drop the last tokens, given as a negative number."""
        if (change := int(tokens_to_remove)) > 0:
            raise OscarError(f"crop({change}) is ambiguous. Pass the tokens to drop as a negative number.")
        self._packed.require_whole()
        if not (columns := self._packed.layout.columns):
            return
        count, native = min(-change, columns), self._native_layers().values()
        if count and not all(states.can_drop(layer, count, columns) for layer in native):
            raise OscarError(
                "This model's sliding or linear layers have dropped the states that crop needs. "
                "Go back to a cache.fork() made earlier, or for sliding layers "
                "call cache.activate_past_recording() before the tokens to drop."
            )
        for layer in native:
            if count or getattr(layer, "record_past", False):  # dropping nothing clears what was recorded
                layer.crop(-count)
        if count:
            self._packed.crop(columns - count)
        if self._shift and self._shift.end > columns - count:
            self._shift = None

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._packed.require_whole()
        if not len(beam_idx):
            self.reset()
        elif self._packed.layout.columns:
            self._packed.select(beam_idx.tolist())
            for layer in self._native_layers().values():
                layer.reorder_cache(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.reorder_cache(torch.arange(len(self._packed.layout.sequences)).repeat_interleave(repeats))

    def batch_select_indices(self, indices: Tensor) -> None:
        if self._packed.layout.columns:
            self.reorder_cache(torch.arange(len(self._packed.layout.sequences))[torch.as_tensor(indices).cpu()])

    @classmethod
    def _restored(
        cls,
        saved: snapshot.Snapshot,
        model: Any,
        profile: Profile | None,
        tokenizer: Any = None,
        bits: float | None = None,
        **settings: Any,
    ) -> Self:
        identity, sink, recent = identity_of(model), saved.windows.sink, saved.windows.recent
        saved.require_model(identity, saved.digests and checks.digests_of(model))  # before a calibration
        if profile is None and not state_of(model).fold:
            profile = checks.cached_fit(saved, model.config, identity, ProfileRequest(cached_name(model), bits=bits))
            bits = None if profile else bits
        profile = checked_profile(model, profile, tokenizer, settings["attention"], sink, recent, bits)
        require_fit(saved, model.config, identity, profile)
        native, index_keys = states.restore(model, saved)
        if not saved.digests:
            checks.require_same_values(saved, model, profile)
        cache = cls(model, profile, sink=sink, recent=recent, **settings)  # it may fold, so all refusals come first
        devices, dtype = layer_devices(model), None if model.dtype == torch.float32 else model.dtype
        snapshot.restore(saved, cache._packed, {index: devices[index] for index in cache._packed.spec.layers}, dtype)
        cache.layers = [native.get(index, layer) for index, layer in enumerate(cache.layers)]
        cache._index_keys.update({index: keys.to(devices[index]) for index, keys in index_keys.items()})
        cache._shift, cache._weights = None, WeightsRecord(model)
        return cache

    def _hold(self, packed: GrowingCache) -> None:
        self._packed = packed
        for index in packed.spec.layers:
            self.layers[index] = PackedLayer(index, packed, self._identity.latent, self._stepwise, self._window_dtype)

    def _write(self, size: int, count: int, dtype: torch.dtype, layers: Mapping[int, Sequence[Tensor]]) -> None:
        """Add unpadded tokens without running the model: each layer's keys and values [size, KV heads, count, D]."""
        step = self._packed.begin(count, [()] * size)
        for index in self._packed.spec.layers:
            self.layers[index].write(*(side.detach().to(dtype) for side in layers[index]))
        self._packed.commit(step, None)

    def _hold_prefix(self, prefix: Cache, dtype: torch.dtype) -> None:
        if self._fold or self._identity.latent:
            raise OscarError("Prefix tuning works with neither folded values nor MLA. Use another kind of adapter.")
        self.reset()
        layers = {index: (prefix.layers[index].keys, prefix.layers[index].values) for index in self._packed.spec.layers}
        size, _, count, _ = layers[min(layers)][0].shape
        self._write(size, count, dtype, layers)
        for index in self._fresh:
            self.layers[index] = prefix.layers[index]

    def _has_its_weights(self, model: Any, *, quick: bool = False) -> bool:
        return self._weights is None or not self._packed.layout.columns or self._weights.matches(model, quick=quick)

    def _native_layers(self) -> dict[int, Any]:
        return {index: self.layers[index] for index in self._fresh}

    @contextlib.contextmanager
    def _generating(self, model: Any, arguments: dict[str, Any]) -> Iterator[None]:
        """Roll back to what the prompt shares with the cache. Undo that if `generate` fails before its first pass."""
        if self._in_generate:
            yield
            return
        self._require_model(model)
        native = self._native_layers().values()
        kept = columns_to_keep(self._packed, native, model, arguments, self._has_its_weights(model))
        try:
            self._in_generate = True
            if dropped := self._packed.layout.columns - kept:
                self._undo = self.fork()
                if kept:
                    self.crop(-dropped)
                else:
                    self.reset()
            self._shift = positions.restored(self._shift, model, self._packed)
            yield
        except BaseException:
            if self._undo is not None:
                self.__dict__.update(vars(self._undo))
            raise
        finally:
            self._undo, self._in_generate = None, False

    def _stepper(self, model: Any, settings: Any, prompt: int, inputs: dict[str, Any]) -> Callable[..., Any]:
        eager, size = model, settings.prefill_chunk_size or generation.chunk_size(model, self)
        if size and not generation.extras(inputs):
            settings.prefill_chunk_size = None  # these settings are this call's own copy
            eager = functools.partial(generation.in_chunks, model, self._packed, size)
        return eager if settings.disable_compile else Decoder(model, self, eager, settings.max_length - prompt)

    def _require_model(self, model: Any) -> None:
        """Refuse another model, or one on other devices, before any layer has changed the cache."""
        self._packed.require_whole()
        state = state_of(model)
        if state.token != self._model:
            raise OscarError("This model is not the one that the cache was made for. Make a new OscarCache for it.")
        if (state.fold and state.fold.token) != self._fold:
            raise OscarError("The model's values were folded after this cache was made. Make a new OscarCache.")
        if self._moved and not self._packed.devices.items() <= layer_devices(model).items():
            raise OscarError("The cache is not on the model's devices. Call cache.to(model).")
        self._moved = False

    def _enter(self, module: nn.Module, arguments: dict[str, Any]) -> None:
        if self._running not in (None, id(module)):
            return
        self._require_model(module)
        require_pass(arguments)
        ids = arguments.get("input_ids")
        if self._weights is None or not self._packed.layout.columns:
            self._weights = WeightsRecord(module)
        elif not (self._in_generate or self._has_its_weights(module, quick=ids is not None and ids.shape[-1] == 1)):
            raise OscarError(OTHER_WEIGHTS)
        if arguments.get("position_ids") is None:
            self._shift = positions.restored(self._shift, module, self._packed)
        self._running, self._arriving, self._undo = id(module), ids, None

    def _plan(self, batch_size: int, q_len: int, attention_mask: Tensor | None) -> None:
        if (layout := self._packed.layout).step is None:  # a model may ask for several masks
            self._packed.begin(q_len, padding_of(attention_mask, batch_size, layout.columns + q_len))

    def _exit(self, module: nn.Module, succeeded: bool) -> None:
        if self._running != id(module):
            return
        self._running, step = None, self._packed.layout.step
        if succeeded:
            if step is None or len(step.attended) != len(self._packed.spec.layers):
                raise OscarError(NOT_ROUTED)
            self._packed.commit(step, self._arriving)
            self._shift = positions.noted(self._shift, module, self._packed)


class StepwiseCache(OscarCache):
    """A pass of many tokens gives the logits of decoding them one by one. Perplexity and fidelity need this."""

    _stepwise = True

    def fill(self, prefix: Prefix) -> None:
        """Hold `prefix` without running the model. Whatever the cache holds already must be the start of it."""
        if prefix.length != (first := self._packed.layout.columns):
            layers = {index: [side[None, :, first:] for side in pair] for index, pair in prefix.keys_values.items()}
            self._write(1, prefix.length - first, prefix.dtype, layers)
        self._index_keys.update(prefix.index_keys)
        for index, other in prefix.others.items():
            self.layers[index] = copy.deepcopy(other)
