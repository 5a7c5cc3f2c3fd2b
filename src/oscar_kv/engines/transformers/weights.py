"""Folding a profile's value matrices into a transformers model, and remembering that it happened."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from oscar_kv.cache.folding import fold_output_projection, fold_value_projection
from oscar_kv.codec import Codec, LayerCodec
from oscar_kv.errors import OscarError
from oscar_kv.profile import ModelIdentity
from oscar_kv.profile.identity import attention_modules, is_plain

_MARK = "_oscar_kv_mark"
_OUTPUTS = ("o_proj", "dense", "out_proj")
# Whatever else an attention module holds might act on the values, so it rules folding out.
_HARMLESS = {"q_proj", "k_proj", "v_proj", "qkv_proj", *_OUTPUTS, "q_norm", "k_norm", "q_layernorm", "k_layernorm"}
_HARMLESS |= {"sinks", "rotary_fn", "rotary_emb", "resid_dropout", "qk_norm"}


@dataclass(frozen=True, eq=False)
class Fold:
    identity: ModelIdentity  # from before, since folding changes the fingerprint
    values: Mapping[int, Codec]
    token: str = field(default_factory=secrets.token_hex)  # the same in copies of the model

    def matches(self, layers: Mapping[int, LayerCodec]) -> bool:
        return layers.keys() == self.values.keys() and all(
            _same(codec.forward, layers[index].value.forward) and _same(codec.backward, layers[index].value.backward)
            for index, codec in self.values.items()
        )


@dataclass(eq=False)
class Mark:
    """What caches know a model by. Its inner models share it, since each can be called or given to a cache."""

    token: str = field(default_factory=secrets.token_hex)  # the same in copies of the model
    fold: Fold | None = None


def mark_of(model: nn.Module) -> Mark:
    if _MARK not in model.__dict__:
        parts = [module.__dict__ for module in model.modules() if hasattr(module, "get_decoder")]
        mark = next((part[_MARK] for part in parts if _MARK in part), Mark())
        for part in (model.__dict__, *parts):
            part.setdefault(_MARK, mark)
    return model.__dict__[_MARK]


def fold_model(model: Any, identity: ModelIdentity, layers: Mapping[int, LayerCodec]) -> Fold:
    """Change the weights in place, after checking every layer."""
    modules = attention_modules(model)
    targets = {index: _targets(modules.get(index), identity) for index in layers}
    fold = Fold(identity, {index: layer.value for index, layer in layers.items()})
    mark_of(model).fold = Fold(identity, {})  # matches no profile, so a model left half folded is refused
    with torch.inference_mode():  # may change weights that were made in either mode
        for index, (values, output) in targets.items():
            folded = [fold_value_projection(tensor, fold.values[index]) for tensor in values]
            folded.append(fold_output_projection(output, fold.values[index]))
            for tensor, new in zip((*values, output), folded, strict=True):
                tensor.copy_(new)
    mark_of(model).fold = fold
    return fold


def _targets(attention: Any, identity: ModelIdentity) -> tuple[list[Tensor], Tensor]:
    """The weight and bias that make a layer's values, and the weight that reads its attention's output."""

    def refusal(reason: str) -> OscarError:
        return OscarError(f"The values cannot be folded into this model: {reason}. Leave fold_values off.")

    output = next((getattr(attention, name) for name in _OUTPUTS if hasattr(attention, name)), None)
    if output is None:
        raise refusal("its attention has no v_proj and o_proj")
    value = attention.v_proj if hasattr(attention, "v_proj") else attention.qkv_proj
    if not all(type(linear) is nn.Linear and is_plain(linear.weight) for linear in (value, output)):
        raise refusal("its weights are quantized or wrapped by an adapter")
    if value.weight.is_meta or output.weight.is_meta:
        raise refusal("its weights are offloaded")
    parts = {name for name, _ in (*attention.named_children(), *attention.named_parameters(recurse=False))} - _HARMLESS
    queries = getattr(getattr(attention, "q_proj", None), "out_features", output.in_features)
    if queries != output.in_features or any("gate" in name or name == "g_proj" for name in parts):
        raise refusal("an output gate stands between attention and o_proj")
    if any("norm" in name for name in parts):
        raise refusal("a norm acts on its values")
    if parts or getattr(attention.config, "clip_qkv", None):
        raise refusal(f"its attention's {min(parts, default='clip_qkv')} may act on the values")
    rows = (identity.kv_heads or 0) * (identity.head_dim or 0)  # the last ones of a fused qkv_proj
    return [tensor.detach()[-rows:] for tensor in (value.weight, value.bias) if tensor is not None], output.weight


def _same(ours: Tensor | None, theirs: Tensor | None) -> bool:
    return ours is theirs or (ours is not None and theirs is not None and torch.equal(ours.cpu(), theirs.cpu()))
