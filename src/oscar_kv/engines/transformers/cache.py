"""The cache that users pass to a transformers model."""

import copy
import threading
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedModel

from oscar_kv.attention import PATHS, Windows
from oscar_kv.cache.layout import Layout, Step
from oscar_kv.engines.transformers.exact import Prefix
from oscar_kv.engines.transformers.generation import UNKNOWN, CachedIds, changes_rope, drafts, guard_generation
from oscar_kv.engines.transformers.layer import NOT_ROUTED, PackedLayer, tensors_in
from oscar_kv.engines.transformers.routing import RoutedCache, ready
from oscar_kv.engines.transformers.weights import fold_model, mark_of
from oscar_kv.errors import OscarError
from oscar_kv.models import attention_layers
from oscar_kv.profile import ModelIdentity, Profile

_NOTHING_NEW = (
    "The input adds nothing to the {} tokens in the cache. Pass them with at least one more, "
    "or call cache.reset() for a new prompt."
)
_readying = threading.Lock()  # or two threads could each fold one model


class OscarCache(RoutedCache):
    """A packed KV cache for `model(...)` and `model.generate(...)`, passed as `past_key_values`.

    Args:
        model: a decoder-only transformers model. It behaves as before with any other cache.
        profile: the model's profile, from `calibrate` or `load_profile`.
        sink: how many of a sequence's first tokens attention reads exactly.
        recent: how many of its latest tokens attention reads exactly.
        attention: "fused" (NVIDIA GPUs), "torch" (any device), or "auto": the kernels for each layer's device.
        fold_values: apply the values' matrices to the model's weights, in place, to save work at every step.
    """

    _stepwise = False
    _window_dtype: torch.dtype | None = None  # the model's, unless a subclass says otherwise

    def __init__(
        self,
        model: Any,
        profile: Profile,
        *,
        sink: int = 64,
        recent: int = 256,
        attention: str = "auto",
        fold_values: bool = False,
    ) -> None:
        if not isinstance(profile, Profile):
            raise OscarError(f"Expected a profile, not a {type(profile).__name__}. Use oscar_kv.load_profile(path).")
        require_path(attention)
        model, windows = _unwrapped(model), Windows(sink, recent)
        packed = attention_layers(model.config)
        with _readying:
            self._model, fold = mark_of(model).token, mark_of(model).fold
            identity = fold.identity if fold else ModelIdentity.from_model(model)
            profile.require_model(identity)
            profile.require_layers(packed)
            codecs = {index: profile.layers[index] for index in packed}
            if fold and not fold.matches(codecs):
                raise OscarError("Another profile's values are folded into this model. Load the model again.")
            ready(model)
            guard_generation(model)
            if fold_values and not fold:
                fold = fold_model(model, identity, codecs)

        layers = DynamicCache(config=model.config).layers
        self._fresh = {index: copy.deepcopy(layer) for index, layer in enumerate(layers) if index not in codecs}
        self._layout, self._fold = Layout(windows), fold and fold.token
        self._running: int | None = None  # the outermost module of the pass under way
        self._ids = CachedIds()
        self._arriving: Tensor | None = None  # the ids of the pass under way
        settings: dict[str, Any] = {"kv_heads": identity.kv_heads, "windows": windows, "path": attention}
        if self._window_dtype is not None:
            settings["dtype"] = self._window_dtype
        for index, codec in codecs.items():
            stored = codec.with_folded_values() if fold else codec
            layers[index] = PackedLayer(index, self._layout, stored, settings, self._stepwise)
        super().__init__(layers=layers)
        self._packed: list[PackedLayer] = [layers[index] for index in packed]

    def __repr__(self) -> str:
        return f"{type(self).__name__}(length={self._layout.columns}, nbytes={self.nbytes})"

    def __deepcopy__(self, memo: dict[int, Any]) -> "OscarCache":
        for layer in self._stock():  # filled outside `no_grad`, their states are tensors that PyTorch will not copy
            memo |= {id(state): state.detach().clone() for state in tensors_in(vars(layer)) if not state.is_leaf}
        memo[id(self)] = twin = object.__new__(type(self))
        twin.__dict__ = copy.deepcopy(self.__dict__, memo)
        return twin

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        # Its layout may change between releases, and on a GPU it holds addresses.
        raise OscarError("An OscarCache cannot be saved or copied shallowly. Use copy.deepcopy(cache).")

    @property
    def nbytes(self) -> int:
        """The bytes of keys and values held: packed pages, exact windows, and sliding and linear layers' states."""
        stock = {
            (storage := tensor.untyped_storage()).data_ptr(): storage.nbytes()
            for layer in self._stock()
            for tensor in tensors_in(vars(layer))
            if tensor.is_floating_point()
        }
        return sum(stock.values()) + sum(layer.store.nbytes for layer in self._packed if layer.store is not None)

    def reset(self) -> None:
        """Forget every token and free the memory."""
        self._layout.clear()
        self._running, self._ids = None, CachedIds()
        for layer in self._packed:
            layer.reset()
        for index, fresh in self._fresh.items():  # in transformers 5.17, their own `reset` keeps their tensors
            self.layers[index] = copy.deepcopy(fresh)

    def crop(self, tokens_to_remove: int) -> None:
        """Drop the last tokens, given as a negative number."""
        if (change := int(tokens_to_remove)) > 0:
            raise OscarError(f"crop({change}) is ambiguous. Pass the tokens to drop as a negative number.")
        self._require_whole()
        change = max(change, -self._layout.columns)
        try:
            for layer in self._stock():  # first, as they may refuse
                layer.crop(change)
        except RuntimeError as error:
            if "activate_past_recording" not in str(error):
                raise
            raise OscarError(
                "This model's sliding or linear layers have dropped the states that crop needs. "
                "Go back to a copy.deepcopy(cache) made earlier, or for sliding layers "
                "call cache.activate_past_recording() before the tokens to drop."
            ) from error
        if change:
            self._layout.crop(self._layout.columns + change)
            self._ids.keep(columns=self._layout.columns)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._require_whole()
        if not self._layout.columns:
            return
        rows = self._layout.select(chosen := beam_idx.tolist())
        self._ids.keep(rows=chosen)
        for layer in self._packed:
            layer.fork(rows)
        for layer in self._stock():
            layer.reorder_cache(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.reorder_cache(torch.arange(len(self._layout.sequences)).repeat_interleave(repeats))

    def batch_select_indices(self, indices: Tensor) -> None:
        if self._layout.columns:
            self.reorder_cache(torch.arange(len(self._layout.sequences))[torch.as_tensor(indices).cpu()])

    def _stock(self) -> list[Any]:
        return [self.layers[index] for index in self._fresh]

    def _require_whole(self) -> None:
        if self._layout.step is not None:
            raise OscarError(
                "A forward pass with this cache failed midway, so its layers disagree. Call cache.reset()."
            )

    def _before_generate(self, model: Any, arguments: dict[str, Any]) -> None:
        """Roll back to what the prompt shares with the cached tokens, so that the answer is to this prompt."""
        self._require_whole()
        ids, embedded, mask = map(arguments.get, ("input_ids", "inputs_embeds", "attention_mask"))
        if not (columns := self._layout.columns):
            return
        if embedded is not None:
            if embedded.shape[1] <= columns:  # embeddings cannot be compared, but these cannot be a continuation
                raise OscarError(_NOTHING_NEW.format(columns))
            return
        if not isinstance(ids, Tensor) or ids.ndim != 2 or (mask is not None and mask.shape[-1] > ids.shape[1]):
            return  # a longer mask says that the ids are only the new ones
        if drafts(model, arguments):
            self.reset()
            return
        if (shared := self._ids.shared_with(ids)) is None or (kept := min(shared, ids.shape[1] - 1)) == columns:
            return
        if columns > max(ids.shape[1], self._layout.windows.size):  # later tokens have taken the ring's places
            kept = min(kept, ids.shape[1] - self._layout.windows.ring)
        # Images are matched to their tokens by order, so a prompt that has any is read whole.
        media = any(name.startswith(("pixel_values", "input_features")) for name in arguments)
        if kept <= 0 or media or changes_rope(model.config, columns, ids.shape[1]):
            self.reset()
        elif not all(_can_roll_back(layer) for layer in self._stock()):
            raise OscarError(
                f"The prompt goes on from only {shared} of the {columns} cached tokens, and this model's sliding or "
                "linear layers cannot go back. Call cache.reset(), or use a copy.deepcopy(cache) made earlier."
            )
        else:
            self.crop(kept - columns)

    def _enter(self, module: nn.Module, arguments: dict[str, Any]) -> None:
        if self._running not in (None, id(module)):
            return
        self._require_whole()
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
        self._running, self._arriving = id(module), arguments.get("input_ids")

    def _require_new_tokens(self, arguments: dict[str, Any]) -> None:
        """For a `generate` that was not guarded. Given no new tokens, it passes on none, or all of them again."""
        inputs, positions, mask = map(arguments.get, ("input_ids", "position_ids", "attention_mask"))
        if not (columns := self._layout.columns) or inputs is None or positions is None:
            return
        count = inputs.shape[-1]
        # Only a length that is suspect already makes the host wait for the positions.
        again = count == columns and (mask is None or mask.shape[1] == count) and int(positions.max()) < columns
        if again or not count:
            raise OscarError(_NOTHING_NEW.format(columns))

    def _exit(self, module: nn.Module, succeeded: bool) -> None:
        if self._running != id(module):
            return
        self._running, step = None, self._layout.step
        if succeeded:
            if step is None or len(step.attended) != len(self._packed):
                raise OscarError(NOT_ROUTED)
            self._commit(step, self._arriving)

    def _commit(self, step: Step, ids: Tensor | None) -> None:
        shape = (len(step.after), step.columns)
        self._ids.add(ids if ids is not None and ids.shape == shape else torch.full(shape, UNKNOWN))
        self._layout.commit(step)


class StepwiseCache(OscarCache):
    """Gives for a forward pass of many tokens what decoding them one by one gives. Fidelity is measured with this."""

    _stepwise = True

    def fill(self, prefix: Prefix) -> None:
        """Hold `prefix` without running the model. Whatever the cache holds already must be the start of it."""
        layout, first = self._layout, self._layout.columns
        if prefix.length != first:
            step = layout.begin(prefix.length - first, [()])
            for layer in self._packed:
                layer.write(step, *prefix.rows[layer.index][:, None, :, first:].to(prefix.dtype))
            self._commit(step, None)
        for index, other in prefix.others.items():
            self.layers[index] = copy.deepcopy(other)


def require_path(attention: str) -> None:
    """Stores are made on first use, which is too late to learn of a wrong choice."""
    if attention not in PATHS:
        raise OscarError(f"There is no attention path {attention!r}. Use one of: {', '.join(PATHS)}.")
    if attention == "fused" and not torch.cuda.is_available():
        raise OscarError("The fused attention path needs an NVIDIA GPU, and PyTorch finds none. Use auto or torch.")


def _can_roll_back(layer: Any) -> bool:
    """A sliding layer can until its window has moved. What it records for drafts reaches back only a few tokens."""
    return getattr(layer, "is_sliding", False) and layer.get_seq_length() < layer.sliding_window


def _unwrapped(model: Any) -> Any:
    """The transformers model, which PEFT or `torch.compile` may have wrapped."""
    for module in model.modules() if isinstance(model, nn.Module) else ():
        if isinstance(module, PreTrainedModel):
            return module
    raise OscarError(f"Expected a transformers model, not a {type(model).__name__}. Pass the loaded model.")
