"""The cache that users pass to a transformers model."""

import contextlib
import copy
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedModel

from oscar_kv import defaults
from oscar_kv.attention import Windows
from oscar_kv.cache import snapshot
from oscar_kv.cache.file import read_snapshot, write_snapshot
from oscar_kv.cache.growing import GrowingCache
from oscar_kv.cache.layout import Step
from oscar_kv.cache.spec import CacheSpec
from oscar_kv.engines.transformers import generation, states
from oscar_kv.engines.transformers.exact import Prefix
from oscar_kv.engines.transformers.graphs import Decoder
from oscar_kv.engines.transformers.layer import NOT_ROUTED, PackedLayer
from oscar_kv.engines.transformers.patches import attach
from oscar_kv.engines.transformers.placement import layer_devices, named_device, require_attention
from oscar_kv.engines.transformers.routing import RoutedCache
from oscar_kv.engines.transformers.weights import fold_model, require_same_fold
from oscar_kv.errors import OscarError
from oscar_kv.models import attention_layers
from oscar_kv.models.marks import mark_of
from oscar_kv.profile import ModelIdentity, Profile
from oscar_kv.resolve import default_profile
from oscar_kv.tensor_file import PathLike

_NOTHING_NEW = (
    "The input adds nothing to the {} tokens in the cache. Pass them with at least one more, "
    "or call cache.reset() for a new prompt."
)
_readying = threading.Lock()  # or two threads could each fold one model


class OscarCache(RoutedCache):
    """A packed KV cache for `model(...)` and `model.generate(...)`.

    Args:
        model: a decoder-only transformers model. It behaves as before with any other cache.
        profile: from `calibrate` or `load_profile`. By default the model's cached profile, calibrated on first use.
        tokenizer: for that calibration, if the model's name does not lead to it.
        sink: how many of a sequence's first tokens attention reads exactly.
        recent: how many of its latest tokens attention reads exactly.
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
        sink: int = defaults.SINK,
        recent: int = defaults.RECENT,
        attention: str = "auto",
        fold_values: bool = False,
    ) -> None:
        model = unwrapped(model)
        profile = checked_profile(model, profile, tokenizer, attention, sink, recent)
        with _readying:
            self._model, fold, self._identity = mark_of(model).token, mark_of(model).fold, _identity(model)
            indices, windows = attention_layers(model.config), Windows(sink, recent)
            spec = CacheSpec.of(profile, self._identity, indices, windows=windows, dtype=model.dtype)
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
        self._moved = self._recorded = False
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
        attention: str = "auto",
        fold_values: bool = False,
    ) -> Self:
        """A cache from `save`, on the model's devices. It needs the weights and the profile that filled it."""
        settings: dict[str, Any] = {"tokenizer": tokenizer, "attention": attention, "fold_values": fold_values}
        return cls._restored(read_snapshot(path), unwrapped(model), profile, **settings)

    def save(self, path: PathLike) -> None:
        """Write one safetensors file, atomically."""
        self._packed.require_whole()
        if not self._packed.layout.columns:
            raise OscarError(
                "This cache holds no tokens, so there is nothing to save. Let the model read a text first."
            )
        write_snapshot(snapshot.export(self._packed, self._identity, states.export(self._stock())), path)

    def fork(self) -> Self:
        """A cache that goes on independently from the same tokens. The two share their packed history."""
        return self._twin(self._packed.fork)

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
        stock = {index: states.copied(layer, devices[index]) for index, layer in self._stock().items()}
        if any(devices[index] != held for index, held in self._packed.devices.items()):
            self._packed.move(devices)
        if self._packed.layout.columns:
            self.layers, self._moved = [stock.get(index, self.layers[index]) for index in indices], True
        return self

    def __repr__(self) -> str:
        return f"{type(self).__name__}(length={self._packed.layout.columns}, nbytes={self.nbytes})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self._twin(self._packed.copy)

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        # Its layout may change between releases, and on a GPU it holds addresses.
        raise OscarError(
            "An OscarCache cannot be pickled or copied shallowly. Use cache.save, cache.fork or copy.deepcopy."
        )

    @property
    def nbytes(self) -> int:
        """What it keeps alive: pages, shared or not, exact windows, and sliding and linear layers' states."""
        return states.held_bytes(self._stock().values()) + self._packed.nbytes

    def get_seq_length(self, layer_idx: int = 0) -> int:
        if self._recorded:
            raise OscarError("it computes with the cache's length on the host")
        return super().get_seq_length(layer_idx)

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return super().get_seq_length(layer_idx)  # for the mask, which packed layers never build

    def reset(self) -> None:
        """Forget every token and free the memory, but for pages that forks still use."""
        self._packed.clear()
        self._running = None
        for index, fresh in self._fresh.items():  # in transformers 5.17, their own `reset` keeps their tensors
            self.layers[index] = copy.deepcopy(fresh)

    def crop(self, tokens_to_remove: int) -> None:
        """Drop the last tokens, given as a negative number."""
        if (change := int(tokens_to_remove)) > 0:
            raise OscarError(f"crop({change}) is ambiguous. Pass the tokens to drop as a negative number.")
        self._packed.require_whole()
        change = max(change, -self._packed.layout.columns)
        try:
            for layer in self._stock().values():  # first, as they may refuse
                layer.crop(change)
        except RuntimeError as error:
            if "activate_past_recording" not in str(error):
                raise
            raise OscarError(
                "This model's sliding or linear layers have dropped the states that crop needs. "
                "Go back to a cache.fork() made earlier, or for sliding layers "
                "call cache.activate_past_recording() before the tokens to drop."
            ) from error
        if change:
            self._packed.crop(self._packed.layout.columns + change)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._packed.require_whole()
        if self._packed.layout.columns:
            self._packed.select(beam_idx.tolist())
            for layer in self._stock().values():
                layer.reorder_cache(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.reorder_cache(torch.arange(len(self._packed.layout.sequences)).repeat_interleave(repeats))

    def batch_select_indices(self, indices: Tensor) -> None:
        if self._packed.layout.columns:
            self.reorder_cache(torch.arange(len(self._packed.layout.sequences))[torch.as_tensor(indices).cpu()])

    @classmethod
    def _restored(cls, saved: snapshot.Snapshot, model: Any, profile: Profile | None, **settings: Any) -> Self:
        saved.require_model(_identity(model))
        if saved.ids.max() >= model.config.get_text_config(decoder=True).vocab_size:
            raise OscarError(f"{saved.source} holds tokens that this model lacks. Read the text again with this model.")
        cache = cls(model, profile, sink=saved.windows.sink, recent=saved.windows.recent, **settings)
        devices, dtype = layer_devices(model), None if model.dtype == torch.float32 else model.dtype
        snapshot.restore(saved, cache._packed, {index: devices[index] for index in cache._packed.spec.layers}, dtype)
        stock = states.restore(model, list(cache._fresh), saved.states, saved.ids.shape, saved.source)
        cache.layers = [stock.get(index, layer) for index, layer in enumerate(cache.layers)]
        return cache

    def _hold(self, packed: GrowingCache) -> None:
        self._packed = packed
        for index in packed.spec.layers:
            self.layers[index] = PackedLayer(index, packed, self._stepwise, self._window_dtype)

    def _twin(self, duplicate: Callable[[], GrowingCache]) -> Self:
        self._packed.require_whole()
        twin = object.__new__(type(self))
        twin.__dict__ = self.__dict__.copy()
        twin.layers = [
            states.copied(layer) if index in self._fresh else None for index, layer in enumerate(self.layers)
        ]
        twin._hold(duplicate())
        return twin

    def _stock(self) -> dict[int, Any]:
        return {index: self.layers[index] for index in self._fresh}

    def _before_generate(self, model: Any, arguments: dict[str, Any]) -> None:
        """Roll back to what the prompt shares with the cached tokens, so that the answer is to this prompt."""
        self._packed.require_whole()
        ids, embedded, mask = map(arguments.get, ("input_ids", "inputs_embeds", "attention_mask"))
        if not (columns := self._packed.layout.columns):
            return
        self._require_place(model)
        if embedded is not None:
            if embedded.shape[1] <= columns:  # embeddings cannot be compared, but these cannot be a continuation
                raise OscarError(_NOTHING_NEW.format(columns))
            return
        if not isinstance(ids, Tensor) or ids.ndim != 2 or (mask is not None and mask.shape[-1] > ids.shape[1]):
            return  # a longer mask says that the ids are only the new ones
        if generation.drafts(model, arguments):
            self.reset()
            return
        shared = self._packed.ids.shared_with(ids)
        if shared is None or (kept := self._packed.reusable(shared, ids.shape[1])) == columns:
            return
        # Images are matched to their tokens by order, so a prompt that has any is read whole.
        media = any(name.startswith(("pixel_values", "input_features")) for name in arguments)
        if not kept or media or generation.changes_rope(model.config, columns, ids.shape[1]):
            self.reset()
        elif not all(map(states.can_roll_back, self._stock().values())):
            raise CannotRollBack(
                f"The prompt goes on from only {shared} of the {columns} cached tokens, and this model's sliding or "
                "linear layers cannot go back. Call cache.reset(), or use a cache.fork() made earlier."
            )
        else:
            self.crop(kept - columns)

    def _stepper(self, model: Any, settings: Any, prompt: int, inputs: dict[str, Any]) -> Callable[..., Any]:
        eager, size = model, settings.prefill_chunk_size or generation.chunk_size(model, self)
        if size and not generation.extras(inputs):
            settings.prefill_chunk_size = None  # these settings are this call's own copy
            eager = functools.partial(generation.in_chunks, model, self._packed, size)
        return eager if settings.disable_compile else Decoder(model, self, eager, settings.max_length - prompt)

    @contextlib.contextmanager
    def _own_step(self, ids: Tensor) -> Iterator[Step]:
        """One more token for each sequence, in a step that the model's hooks leave alone."""
        self._packed.require_whole()
        self._running = id(self)
        try:
            yield (step := self._packed.begin(1, [sequence.gaps for sequence in self._packed.layout.sequences]))
            self._packed.commit(step, ids)
        finally:
            self._running = None

    @contextlib.contextmanager
    def _recording(self) -> Iterator[None]:
        """A graph would keep the length that the model reads now, so it may not read it."""
        self._recorded = True
        try:
            yield
        finally:
            self._recorded = False

    def _require_place(self, model: Any) -> None:
        """Before any layer runs, so that nothing is lost."""
        if self._moved and not self._packed.devices.items() <= layer_devices(model).items():
            raise OscarError("The cache is not on the model's devices. Call cache.to(model).")
        self._moved = False

    def _enter(self, module: nn.Module, arguments: dict[str, Any]) -> None:
        if self._running not in (None, id(module)):
            return
        self._packed.require_whole()
        mark = mark_of(module)
        if mark.token != self._model:
            raise OscarError("This model is not the one that the cache was made for. Make a new OscarCache for it.")
        if (mark.fold and mark.fold.token) != self._fold:
            raise OscarError("The model's values were folded after this cache was made. Make a new OscarCache.")
        mask = arguments.get("attention_mask")
        if mask is not None and getattr(mask, "ndim", None) != 2:
            raise OscarError("OscarCache cannot apply a prepared mask. Pass a 2D attention_mask of ones and zeros.")
        if arguments.get("use_cache") is False:  # `generate` would feed the cached tokens again at every step
            raise OscarError("A cache was passed with use_cache=False. Pass use_cache=True.")
        if arguments.get("output_attentions"):
            raise OscarError("OscarCache never forms attention weights. Use the stock cache for output_attentions.")
        self._require_new_tokens(arguments)
        self._require_place(module)
        self._running, self._arriving = id(module), arguments.get("input_ids")

    def _require_new_tokens(self, arguments: dict[str, Any]) -> None:
        """For a `generate` that was not guarded. Given no new tokens, it passes on none, or all of them again."""
        inputs, positions, mask = map(arguments.get, ("input_ids", "position_ids", "attention_mask"))
        if not (columns := self._packed.layout.columns) or inputs is None or positions is None:
            return
        count = inputs.shape[-1]
        # Only a length that is suspect already makes the host wait for the positions.
        again = count == columns and (mask is None or mask.shape[1] == count) and int(positions.max()) < columns
        if again or not count:
            raise OscarError(_NOTHING_NEW.format(columns))

    def _exit(self, module: nn.Module, succeeded: bool) -> None:
        if self._running != id(module):
            return
        self._running, step = None, self._packed.layout.step
        if succeeded:
            if step is None or len(step.attended) != len(self._packed.spec.layers):
                raise OscarError(NOT_ROUTED)
            self._packed.commit(step, self._arriving)


class StepwiseCache(OscarCache):
    """Gives for a forward pass of many tokens what decoding them one by one gives. Fidelity is measured with this."""

    _stepwise = True

    def fill(self, prefix: Prefix) -> None:
        """Hold `prefix` without running the model. Whatever the cache holds already must be the start of it."""
        packed, first = self._packed, self._packed.layout.columns
        if prefix.length != first:
            step = packed.begin(prefix.length - first, [()])
            for index in packed.spec.layers:
                self.layers[index].write(*prefix.rows[index][:, None, :, first:].to(prefix.dtype))
            packed.commit(step, None)
        for index, other in prefix.others.items():
            self.layers[index] = copy.deepcopy(other)


class CannotRollBack(OscarError):
    """The cache is as it was."""


def checked_profile(
    model: Any, profile: Profile | None, tokenizer: Any, attention: str, sink: int, recent: int
) -> Profile:
    """The given profile or the model's own. Wrong settings are refused before a calibration, not after it."""
    require_attention(attention)
    Windows(sink, recent)
    if profile is None:
        fold = mark_of(model).fold
        return (fold and fold.profile) or default_profile(model, tokenizer)
    if not isinstance(profile, Profile):
        raise OscarError(f"Expected a profile, not a {type(profile).__name__}. Use oscar_kv.load_profile(path).")
    return profile


def _identity(model: Any) -> ModelIdentity:
    return fold.identity if (fold := mark_of(model).fold) else ModelIdentity.from_model(model)


def unwrapped(model: Any) -> Any:
    """The transformers model, which PEFT or `torch.compile` may have wrapped."""
    for module in model.modules() if isinstance(model, nn.Module) else ():
        if isinstance(module, PreTrainedModel):
            return module
    raise OscarError(f"Expected a transformers model, not a {type(model).__name__}. Pass the loaded model.")
