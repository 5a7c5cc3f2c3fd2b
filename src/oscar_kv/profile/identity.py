"""Which model a profile belongs to."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

# Stored profiles hold samples taken by these rules, so a change to them needs new part names.
_SAMPLES = 128
_EMBEDDING_ROWS = 1024
# Relative distance between samples. Rounding weights to 4 bits gives about 0.1, and unrelated weights give 1.4.
_TOLERANCE = 0.25
_PLAIN = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


@dataclass(frozen=True)
class ModelIdentity:
    """A field is None where it is unknown, as in the original's files; such a field matches any model."""

    name: str | None = None  # for messages only: one model has many paths
    model_type: str | None = None
    layer_count: int | None = None
    query_heads: int | None = None
    kv_heads: int | None = None
    head_dim: int | None = None
    rope: dict[str, Any] | None = dataclasses.field(default=None, hash=False)  # JSON values
    # A few weights by part of the model; see `with_weights`. Only parts that both sides have are compared.
    fingerprint: dict[str, list[float]] | None = dataclasses.field(default=None, hash=False, repr=False)

    @classmethod
    def from_config(cls, config: Any) -> ModelIdentity:
        text = config.get_text_config(decoder=True)
        heads = text.num_attention_heads
        return cls(
            name=config.name_or_path or None,
            model_type=text.model_type,
            layer_count=text.num_hidden_layers,
            query_heads=heads,
            kv_heads=getattr(text, "num_key_value_heads", None) or heads,
            head_dim=getattr(text, "head_dim", None) or text.hidden_size // heads,
            rope=_rope(text),
        )

    @classmethod
    def from_model(cls, model: Any) -> ModelIdentity:
        """Of a transformers model, whose weights may be quantized, offloaded or on any device."""
        identity, modules = cls.from_config(model.config), attention_modules(model)
        order = sorted(modules)
        chosen = {order[place] for place in (0, len(order) // 2, -1)} if order else set()
        projections = {index: _projections(modules[index], identity) for index in sorted(chosen)}
        return identity.with_weights(_weight(model.get_input_embeddings()), projections)

    def with_weights(
        self, embedding: Tensor | None, projections: Mapping[int, tuple[Tensor | None, Tensor | None]]
    ) -> ModelIdentity:
        """Add a fingerprint of the embedding [tokens, hidden], and of key and value weights [rows, hidden] by layer.

        It reads the first 1,024 tokens and the first KV head only, which the first rank of a tensor-parallel model
        holds. Weights that are None or quantized are left out.
        """
        parts = {"embedding": _sample(embedding, _EMBEDDING_ROWS)}
        for index, pair in projections.items():
            for side, weight in zip(("key", "value"), pair, strict=True):
                parts[f"layer {index} {side}"] = _sample(weight, self.head_dim or 1)
        return dataclasses.replace(self, fingerprint={part: sample for part, sample in parts.items() if sample} or None)

    def differences(self, model: ModelIdentity, holder: str = "profile", tolerance: float = _TOLERANCE) -> list[str]:
        found = [
            f"{name} is {ours} in the {holder} and {theirs} in the model"
            for name, ours, theirs in self._settings(model)
            if ours != theirs
        ]
        ours, theirs = self.fingerprint or {}, model.fingerprint or {}
        changed = [part for part in ours if part in theirs and not _close(ours[part], theirs[part], tolerance)]
        if changed and not found:  # other shapes imply other weights
            found.append(f"the shapes match, but the weights differ ({', '.join(changed)})")
        return found

    def _settings(self, model: ModelIdentity) -> Iterator[tuple[str, Any, Any]]:
        for name in ("model_type", "layer_count", "query_heads", "kv_heads", "head_dim"):
            if None not in (pair := (getattr(self, name), getattr(model, name))):
                yield name, *pair
        if self.rope is not None and model.rope is not None:
            for name in sorted(self.rope.keys() | model.rope.keys()):
                yield f"RoPE's {name}", self.rope.get(name, "unset"), model.rope.get(name, "unset")


def attention_modules(model: Any) -> dict[int, Any]:
    """The text decoder's attention modules by layer, where they have the usual projections."""
    decoder = model.get_decoder() if hasattr(model, "get_decoder") else model
    return {
        module.layer_idx: module
        for module in decoder.modules()
        if isinstance(getattr(module, "layer_idx", None), int)
        and (hasattr(module, "v_proj") or hasattr(module, "qkv_proj"))
    }


def is_plain(weight: Any) -> bool:
    """Whether a weight's elements are its values. Quantized ones are integers, 8-bit floats or tensor subclasses."""
    return isinstance(weight, Tensor) and type(weight.data) is Tensor and weight.dtype in _PLAIN and weight.ndim == 2


def _rope(config: Any) -> dict[str, Any]:
    """The full-attention layers' settings, without the defaults that some versions of transformers spell out."""
    given = getattr(config, "rope_parameters", None) or {}
    given = dict(given.get("full_attention", given) or {})
    given.setdefault("rope_type", given.pop("type", None))
    given.setdefault("partial_rotary_factor", getattr(config, "partial_rotary_factor", None))
    defaults = {"rope_type": "default", "partial_rotary_factor": 1.0}
    kept = {name: value for name, value in given.items() if name != "type" and value not in (None, defaults.get(name))}
    return json.loads(json.dumps(kept, default=str))


def _weight(module: Any) -> Any:
    weight = getattr(module, "weight", None)
    if isinstance(weight, Tensor) and weight.is_meta:
        offloaded = getattr(getattr(module, "_hf_hook", None), "weights_map", None)
        return None if offloaded is None else offloaded["weight"]
    return weight


def _projections(attention: Any, identity: ModelIdentity) -> tuple[Tensor | None, Tensor | None]:
    if hasattr(attention, "v_proj"):
        return _weight(getattr(attention, "k_proj", None)), _weight(attention.v_proj)
    weight = _weight(attention.qkv_proj)
    queries, keys = ((heads or 0) * (identity.head_dim or 0) for heads in (identity.query_heads, identity.kv_heads))
    if not is_plain(weight) or len(weight) != queries + 2 * keys:
        return None, None
    return weight[queries:], weight[queries + keys :]


def _sample(weight: Tensor | None, rows: int) -> list[float]:
    if weight is None or not is_plain(weight) or weight.is_meta:
        return []
    steps = torch.arange(_SAMPLES, device=weight.device)
    # Prime strides scatter the samples over rows and columns of any size.
    values = weight.detach()[steps * 389 % min(rows, len(weight)), steps * 7919 % weight.shape[1]]
    return [float(f"{value:.3g}") for value in values.float().nan_to_num().tolist()]


def _close(ours: list[float], theirs: list[float], tolerance: float) -> bool:
    return len(ours) == len(theirs) and math.dist(ours, theirs) <= tolerance * math.hypot(*ours)
