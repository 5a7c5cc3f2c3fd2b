"""The native cache layers that hold sliding and linear layers' states: copying, moving, and a form for files."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from oscar_kv.cache.snapshot import Snapshot
from oscar_kv.errors import OscarError
from oscar_kv.models import cache_argument, evaluating, indexed_layers, input_device

# Those whose whole state `_states` finds.
_KNOWN = {
    "DummyLayer",
    "DynamicSlidingWindowLayer",
    "LinearAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
}


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def held_bytes(layers: Iterable[Any], *buffers: Tensor) -> int:
    """Of the memory behind the layers' states and the buffers. What several share counts once."""
    found = [state for layer in layers for state in tensors_in(vars(layer)) if state.is_floating_point()]
    storages = [tensor.untyped_storage() for tensor in (*found, *buffers)]
    return sum({(storage.device, storage.data_ptr()): storage.nbytes() for storage in storages}.values())


def copied(layer: Any, device: torch.device | None = None) -> Any:
    """A copy with compact, detached tensors. `deepcopy` would keep a view's whole storage, and refuse gradients."""
    with torch.inference_mode(False):
        states = {id(state): state.detach().to(device or state.device, copy=True) for state in tensors_in(vars(layer))}
        twin = copy.deepcopy(layer, states)
    if device is not None and getattr(twin, "device", None) is not None:
        twin.device = device
    return twin


def can_drop(layer: Any, count: int, columns: int) -> bool:
    """Whether the layer can go back by `count` tokens. Its own `crop` does not check that."""
    left, sliding = columns - count, getattr(layer, "is_sliding", False) and layer.is_initialized
    if sliding and layer.keys.shape[2] - count < min(left, layer.sliding_window - 1):
        return False
    if not hasattr(layer, "conv_states"):
        return True
    if not layer.record_past:
        return False
    recorded = None  # tokens since the recording began
    for number, state in layer.conv_states.items():
        if state is not None:
            width, kernel = state.shape[-1], layer.conv_kernel_size[number]
            recorded = columns if width == columns else width - kernel
            if width - count < min(left, kernel):
                return False
    for number, state in layer.recurrent_states.items():
        if state is not None:
            # A pass records its first state and its last few, so only single tokens leave no gaps. 5.17 records none.
            held = len(getattr(layer, "recurrent_states_history", {}).get(number, ()))
            if count > held or (held != recorded and count > layer.recurrent_states_to_keep):
                return False
    return True


def export(layers: Mapping[int, Any], index_keys: Mapping[int, Tensor]) -> dict[str, Tensor]:
    """The layers' states under the file's names, without what was recorded to roll speculative tokens back."""
    if other := {type(layer).__name__ for layer in layers.values()} - _KNOWN:
        raise OscarError(f"A saved cache cannot hold this model's {min(other)}. Keep a cache.fork() in memory instead.")
    found = {f"{index}.{name}": state for index, layer in layers.items() for name, state in _states(layer).items()}
    return found | {f"{index}.index_keys": keys for index, keys in index_keys.items()}


@torch.inference_mode(False)  # or the states could never be written outside that mode
def restore(model: Any, snapshot: Snapshot) -> tuple[dict[int, Any], dict[int, Tensor]]:
    """The layers that are not packed, and the index keys. One token shows each state's size, dtype and device."""
    probe, saved, source = DynamicCache(config=model.config), snapshot.states, snapshot.source
    indices = [index for index in range(len(probe.layers)) if index not in snapshot.layers]
    sequences, columns = snapshot.ids.shape
    if indices:
        with evaluating(model):
            model(torch.zeros(1, 1, dtype=torch.long, device=input_device(model)), **cache_argument(model, probe))
    layers = {index: probe.layers[index] for index in indices}
    index_keys = {index: saved.get(f"{index}.index_keys", torch.empty(0)) for index in indexed_layers(model)}
    size = getattr(model.config.get_text_config(decoder=True), "index_head_dim", None)
    if any(keys.shape != (sequences, columns, size) for keys in index_keys.values()):
        raise OscarError(f"{source} does not hold this model's index keys. Read the text again.")
    if saved.keys() != export(layers, index_keys).keys():
        raise OscarError(f"{source} does not hold this model's sliding and linear layers. Read the text again.")
    for index, layer in layers.items():
        for name, example in _states(layer).items():
            state, wanted = saved[f"{index}.{name}"], [sequences, *example.shape[1:]]
            if name in ("keys", "values"):
                wanted[2] = min(columns, layer.sliding_window - 1)
            if list(state.shape) != wanted:
                raise OscarError(
                    f"{source} has a state of shape {list(state.shape)} in layer {index}, where this model has "
                    f"{wanted}. Read the text again with this model."
                )
            _set(layer, name, state.to(example, copy=True))
        if hasattr(layer, "cumulative_length"):
            layer.cumulative_length = columns
        if hasattr(layer, "cumulative_length_linear"):
            layer.cumulative_length_linear.fill_(columns)
    return layers, index_keys


def _states(layer: Any) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    if getattr(layer, "is_sliding", False):
        found |= {name: getattr(layer, name)[:, :, 1 - layer.sliding_window :] for name in ("keys", "values")}
    for number, state in getattr(layer, "conv_states", {}).items():
        if state is not None:  # padded or cut on the left
            found[f"convolution.{number}"] = torch.nn.functional.pad(
                state, (layer.conv_kernel_size[number] - state.shape[-1], 0)
            )
    for number, state in getattr(layer, "recurrent_states", {}).items():
        if state is not None:
            found[f"recurrence.{number}"] = state
    return found


def _set(layer: Any, name: str, state: Tensor) -> None:
    kind, _, number = name.partition(".")
    if number:
        (layer.conv_states if kind == "convolution" else layer.recurrent_states)[int(number)] = state
    else:
        setattr(layer, name, state)
