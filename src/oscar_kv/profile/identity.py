"""Which model a profile belongs to."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

# Stored profiles hold samples taken by these rules, so a change to them needs new part names.
_SAMPLES = 128
_EMBEDDING_ROWS = 1024
# Relative distance between samples. Rounding weights to 4 bits gives about 0.1, and unrelated weights give 1.4.
_TOLERANCE = 0.25
_PLAIN = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
SAME_MODELS = {"kimi_k2": "deepseek_v3"}  # types that transformers knows only by another name


class Shape(NamedTuple):
    """Of what one layer caches. With MLA the keys are the rotary key, and the values the latent."""

    query_heads: int
    kv_heads: int
    key_dim: int
    value_dim: int


@dataclass(frozen=True)
class ModelIdentity:
    """A field is None where it is unknown, as in the original's files; such a field matches any model.

    The heads and their size are those of the first full-attention layer.
    """

    name: str | None = None  # for messages only: one model has many paths
    model_type: str | None = None
    layer_count: int | None = None
    query_heads: int | None = None
    kv_heads: int | None = None
    head_dim: int | None = None
    rope: dict[str, Any] | None = dataclasses.field(default=None, hash=False)  # JSON values
    # A few weights by part of the model; see `with_weights`. Only parts that both sides have are compared.
    fingerprint: dict[str, list[float]] | None = dataclasses.field(default=None, hash=False, repr=False)
    # The `Shape` of each full-attention layer that the fields above do not describe, by its index as text.
    shapes: dict[str, list[int]] | None = dataclasses.field(default=None, hash=False)
    latent: bool = False  # the layers have MLA

    @classmethod
    def from_config(cls, config: Any) -> ModelIdentity:
        text = config.get_text_config(decoder=True)
        kinds = getattr(text, "layer_types", None) or ["full_attention"] * text.num_hidden_layers
        full = [index for index, kind in enumerate(kinds) if kind == "full_attention" or is_sparse(config)] or [0]
        shapes = {index: _shape(layer_config(text, index)) for index in full}
        first = shapes[full[0]]
        uneven = {str(index): list(shape) for index, shape in shapes.items() if shape != (*first[:3], first.key_dim)}
        name, rope = config.name_or_path or None, _rope(layer_config(text, full[0]))
        return cls(
            name,
            SAME_MODELS.get(text.model_type, text.model_type),
            text.num_hidden_layers,
            *first[:3],
            rope,
            shapes=uneven or None,
            latent=is_latent(config),
        )

    @classmethod
    def from_model(cls, model: Any) -> ModelIdentity:
        """Of a transformers model, whose weights may be quantized, offloaded or on any device."""
        identity, modules = cls.from_config(model.config), attention_modules(model)
        order = sorted(modules)
        chosen = {order[place] for place in (0, len(order) // 2, -1)} if order else set()
        projections = {index: _projections(modules[index], identity.shape(index)) for index in sorted(chosen)}
        return identity.with_weights(fetched(model.get_input_embeddings()), projections)

    def shape(self, index: int) -> Shape:
        """Of a full-attention layer. What is unknown is 0."""
        usual = self.query_heads, self.kv_heads, self.head_dim, self.head_dim
        return Shape(*(size or 0 for size in (self.shapes or {}).get(str(index), usual)))

    def describe(self) -> dict[str, Any]:
        """JSON values. Later fields stand only where they are needed, so other models' files and keys stay the same."""
        fields = dataclasses.asdict(self)
        return {name: value for name, value in fields.items() if value or name not in ("shapes", "latent")}

    def with_weights(
        self, embedding: Tensor | None, projections: Mapping[int, tuple[Tensor | None, Tensor | None]]
    ) -> ModelIdentity:
        """Add a fingerprint of the embedding [tokens, hidden], and of key and value weights [rows, hidden] by layer.

        It reads the first 1,024 tokens and the first KV head only, which the first rank of a tensor-parallel model
        holds. Weights that are None or quantized are left out.
        """
        parts = {"embedding": _sample(embedding, _EMBEDDING_ROWS)}
        for index, pair in projections.items():
            for side, weight, size in zip(("key", "value"), pair, self.shape(index)[2:], strict=True):
                parts[f"layer {index} {side}"] = _sample(weight, size or 1)
        return dataclasses.replace(self, fingerprint={part: sample for part, sample in parts.items() if sample} or None)

    def differences(self, model: ModelIdentity, holder: str = "profile", tolerance: float = _TOLERANCE) -> list[str]:
        names = "model_type", "layer_count", "query_heads", "kv_heads", "head_dim"
        pairs = {name: (getattr(self, name), getattr(model, name)) for name in names}
        if self.rope is not None and model.rope is not None:
            for name in sorted(self.rope.keys() | model.rope.keys()):
                pairs[f"RoPE's {name}"] = self.rope.get(name, "unset"), model.rope.get(name, "unset")
        found = [
            f"{name} is {ours} in the {holder} and {theirs} in the model"
            for name, (ours, theirs) in pairs.items()
            if ours != theirs and None not in (ours, theirs)
        ]
        ours, theirs = self.fingerprint or {}, model.fingerprint or {}
        changed = [part for part in ours if part in theirs and not _close(ours[part], theirs[part], tolerance)]
        if changed and not found:  # other shapes imply other weights
            found.append(f"the shapes match, but the weights differ ({', '.join(changed)})")
        return found


def layer_config(text: Any, index: int) -> Any:
    """A text model's config as one of its layers sees it."""
    return text.per_layer_config[index] if getattr(text, "per_layer_attributes", None) else text


def is_latent(config: Any) -> bool:
    """Whether a model's full-attention layers have MLA."""
    return bool(getattr(layer_config(config.get_text_config(decoder=True), 0), "kv_lora_rank", None))


def is_sparse(config: Any) -> bool:
    """Whether a model's MLA layers attend only to the tokens that an indexer chooses."""
    if not hasattr(text := config.get_text_config(decoder=True), "index_topk"):
        return False  # every pass asks, and a layer's config may be slow to make
    return is_latent(config) and bool(text.index_topk and getattr(text, "layer_types", None))


def attention_modules(model: Any) -> dict[int, Any]:
    """The text decoder's attention modules by layer, where they have the usual projections."""
    decoder = model.get_decoder() if hasattr(model, "get_decoder") else model
    return {
        module.layer_idx: module
        for module in decoder.modules()
        if isinstance(getattr(module, "layer_idx", None), int)
        and any(hasattr(module, name) for name in ("v_proj", "qkv_proj", "kv_b_proj"))
    }


def fetched(module: Any, name: str = "weight") -> Any:
    """A module's tensor, if it has one. accelerate's hook keeps those that are offloaded."""
    weight = getattr(module, name, None)
    offloaded = getattr(getattr(module, "_hf_hook", None), "weights_map", None)
    return offloaded[name] if offloaded is not None and getattr(weight, "is_meta", False) else weight


def is_plain(weight: Any) -> bool:
    """Whether a weight's elements are its values. Quantized ones are integers, 8-bit floats or tensor subclasses."""
    return isinstance(weight, Tensor) and type(weight.data) is Tensor and weight.dtype in _PLAIN and weight.ndim == 2


def _shape(config: Any) -> Shape:
    heads = config.num_attention_heads
    if rank := getattr(config, "kv_lora_rank", None):
        return Shape(heads, 1, config.qk_rope_head_dim, rank)
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    kv_heads, value_size = (getattr(config, name, None) for name in ("num_key_value_heads", "v_head_dim"))
    return Shape(heads, kv_heads or heads, size, value_size or size)


def _rope(config: Any) -> dict[str, Any]:
    """The full-attention layers' settings, without the defaults that some versions of transformers spell out."""
    given = getattr(config, "rope_parameters", None) or {}
    given = dict(given.get("full_attention", given) or {})
    given.setdefault("rope_type", given.pop("type", None))
    given.setdefault("partial_rotary_factor", getattr(config, "partial_rotary_factor", None))
    defaults = {"rope_type": "default", "partial_rotary_factor": 1.0}
    kept = {name: value for name, value in given.items() if name != "type" and value not in (None, defaults.get(name))}
    return json.loads(json.dumps(kept, default=str))


def _projections(attention: Any, shape: Shape) -> tuple[Tensor | None, Tensor | None]:
    if hasattr(attention, "v_proj"):
        return fetched(getattr(attention, "k_proj", None)), fetched(attention.v_proj)
    if hasattr(attention, "kv_b_proj"):
        return fetched(attention.kv_b_proj), None  # it begins with the first head's keys
    weight = fetched(attention.qkv_proj)
    queries, keys = shape.query_heads * shape.key_dim, shape.kv_heads * shape.key_dim
    if not is_plain(weight) or len(weight) != queries + keys + shape.kv_heads * shape.value_dim:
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
