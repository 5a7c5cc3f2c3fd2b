"""Telling whether a model still has the weights and adapters that computed a cache's keys and values."""

import hashlib
import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from oscar_kv.models.loading import decoder_of
from oscar_kv.profile.identity import fetched

_SAMPLES = 64  # of each tensor
_ROUNDING = 0.0045  # relative, of a cast to bfloat16 plus one to float16
_CHUNK = 2**24  # elements that are cast at once
# Endings of the config's fields that cannot change a key or a value.
_INERT: tuple[str, ...] = ("name_or_path", "_version", "dtype", "use_cache", "architectures", "_token_id")
_INERT += ("id2label", "label2id", "return_dict", "_hidden_states", "_attentions", "dropout")
_INERT += ("initializer_range", "tie_word_embeddings")


class _Weight(NamedTuple):
    layer: str  # the numbers in its name; adapters and wrappers change the rest
    module: Any
    name: str
    tensor: Tensor


class WeightsRecord:
    """A text model's weights and adapters at one moment, as far as a few milliseconds can tell."""

    def __init__(self, model: Any) -> None:
        tensors, self._adapters, self._versions = _survey(model)
        self._samples = sample(tensors)

    def matches(self, model: Any, *, quick: bool = False) -> bool:
        """`quick` spares a decode step the wait for the GPU, and misses only a write through `.data`."""
        tensors, adapters, versions = _survey(model)
        if adapters != self._adapters or any(self._versions.get(key, n) != n for key, n in versions.items()):
            return False
        return (quick and versions == self._versions) or same_samples(self._samples, sample(tensors))


def sample(tensors: Iterable[Tensor]) -> Tensor:
    """Some elements of each tensor, as float32 [n] on the CPU."""
    parts = [part.flatten()[:: part.numel() // _SAMPLES | 1] for tensor in tensors for part in _plain(tensor)]
    return torch.cat([part.to(parts[0].device, torch.float32) for part in parts]).cpu() if parts else torch.empty(0)


def same_samples(first: Tensor, second: Tensor) -> bool:
    """Each element must agree but for a cast to 16 bits."""
    return first.shape == second.shape and torch.allclose(first, second, _ROUNDING, 1e-7, equal_nan=True)


def digests(model: Any, known: Mapping[Tensor, list[str]]) -> dict[str, list[str]]:
    """All that a saved cache depends on, by part. Two models agree in a part if their lists have an entry in common.

    It reads every weight, except those whose `checksums` are `known`.
    """
    decoder, adapters = decoder_of(model), list[str]()
    text = list(_in_use(decoder, adapters))
    inside = set(decoder.modules())
    encoders = [weight for weight in _in_use(model.base_model, []) if weight.module not in inside]
    found = {"adapters": [_hash(adapters)]}
    for part, weights in (("weights", text), ("encoders' weights", encoders)):
        sums = [(layer, known.get(tensor) or checksums(fetched(owner, name))) for layer, owner, name, tensor in weights]
        if sums:
            found[part] = [_hash(sorted((layer, pair[kind]) for layer, pair in sums)) for kind in (0, 1)]
    config = model.config.get_text_config(decoder=True).to_dict()
    return found | {name: [json.dumps(value, default=str)] for name, value in _fields(config)}


def checksums(tensor: Tensor) -> list[str]:
    """Of all its elements, rounded to bfloat16 and to float16, so that one of the two survives a change of dtype."""
    hashes = {dtype: hashlib.sha256() for dtype in (torch.bfloat16, torch.float16)}
    for part in _plain(tensor):
        rows = torch.atleast_2d(part).flatten(0, -2)
        for chunk in rows.split(max(1, _CHUNK // rows.shape[1])):
            for dtype, digest in hashes.items():
                rounded = chunk.to(dtype) if chunk.is_floating_point() else chunk
                bits = rounded.view(torch.int16) if rounded.is_floating_point() else rounded
                digest.update(bits.sum(1, dtype=torch.int64).cpu().numpy().astype("<i8").tobytes())
    return [digest.hexdigest() for digest in hashes.values()]


def _survey(model: Any) -> tuple[list[Tensor], list[str], dict[int, int]]:
    """The text model's tensors but for offloaded ones, its adapters' settings, and each tensor's count of writes."""
    adapters: list[str] = []
    tensors = [weight.tensor for weight in _in_use(decoder_of(model), adapters) if not weight.tensor.is_meta]
    return tensors, adapters, {id(tensor): 0 if tensor.is_inference() else tensor._version for tensor in tensors}


def _in_use(
    module: Any, adapters: list[str], layer: str = "", only: Collection[str] | None = None
) -> Iterator[_Weight]:
    """The weights without those of idle PEFT adapters. The settings of the active ones are added to `adapters`."""
    for name, tensor in (module._parameters | module._buffers).items():
        wanted = name not in module._non_persistent_buffers_set and (only is None or name in only)
        if wanted and tensor is not None and tensor.numel():
            yield _Weight(layer, module, name, tensor)
    active = None
    if "_active_adapter" in vars(module) and (active := [] if module.disable_adapters else module.active_adapters):
        scales = getattr(module, "scaling", None)
        # PEFT passes a call's own choice, such as `adapter_names`, in the keywords of a hook.
        chosen = [getattr(hook, "keywords", None) for hook in module._forward_pre_hooks.values()]
        adapters.append(repr(([scales.get(name) for name in active] if isinstance(scales, dict) else None, chosen)))
    for name, child in module._modules.items():
        if isinstance(child, nn.Module) and (only is None or name in only):
            place = f"{layer}.{name}" if name.isdigit() and only is None else layer
            yield from _in_use(child, adapters, place, active if type(child).__name__.endswith("Dict") else None)


def _plain(tensor: Any) -> list[Tensor]:
    """A quantized or sharded tensor wraps several plain ones."""
    if hasattr(tensor, "__tensor_flatten__"):
        inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return [part for each in inner if isinstance(each, Tensor) for part in _plain(each)]
    return [tensor.data] if tensor.numel() else []


def _fields(config: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in config.items():
        if not str(name).endswith(_INERT):
            yield from _fields(value, f"{prefix}{name}.") if isinstance(value, dict) else [(f"{prefix}{name}", value)]


def _hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
