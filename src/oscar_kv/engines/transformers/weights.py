"""Folding a profile's value matrices into a transformers model."""

from typing import Any

import torch
from torch import Tensor, nn

from oscar_kv.cache.folding import fold_output_projection, fold_value_projection
from oscar_kv.errors import OscarError
from oscar_kv.models.marks import Fold, mark_of
from oscar_kv.profile import ModelIdentity, Profile, Shape
from oscar_kv.profile.identity import attention_modules, is_plain

_OUTPUTS = ("o_proj", "dense", "out_proj")
# Whatever else an attention module holds might act on the values, so it rules folding out.
_HARMLESS = {"q_proj", "k_proj", "v_proj", "qkv_proj", *_OUTPUTS, "q_norm", "k_norm", "q_layernorm", "k_layernorm"}
_HARMLESS |= {"sinks", "rotary_fn", "rotary_emb", "resid_dropout", "qk_norm"}


def fold_model(model: Any, identity: ModelIdentity, profile: Profile) -> Fold:
    """Change the weights in place, after checking every layer."""
    modules, mark = attention_modules(model), mark_of(model)
    targets = {index: _targets(modules.get(index), identity.shape(index)) for index in profile.layers}
    mark.fold = Fold(identity, None)  # matches no profile, so a model left half folded is refused
    with torch.inference_mode():  # may change weights that were made in either mode
        for index, (values, output) in targets.items():
            codec = profile.layers[index].value
            folded = [
                *(fold_value_projection(tensor, codec) for tensor in values),
                fold_output_projection(output, codec),
            ]
            for tensor, new in zip((*values, output), folded, strict=True):
                tensor.copy_(new)
    mark.fold = Fold(identity, profile)
    return mark.fold


def require_same_fold(fold: Fold, profile: Profile) -> None:
    theirs = fold.profile.layers if fold.profile else {}
    pairs = ((layer.value, theirs[index].value) for index, layer in profile.layers.items())
    if theirs.keys() != profile.layers.keys() or not all(
        _same(ours.forward, other.forward) and _same(ours.backward, other.backward) for ours, other in pairs
    ):
        raise OscarError("Another profile's values are folded into this model. Load the model again.")


def _targets(attention: Any, shape: Shape) -> tuple[list[Tensor], Tensor]:
    """The weight and bias that make a layer's values, and the weight that reads its attention's output."""

    def refusal(reason: str) -> OscarError:
        return OscarError(f"The values cannot be folded into this model: {reason}. Leave fold_values off.")

    if hasattr(attention, "kv_b_proj"):
        raise refusal("its latent serves as keys too")
    output = next((getattr(attention, name) for name in _OUTPUTS if hasattr(attention, name)), None)
    if output is None:
        raise refusal("its attention has no v_proj and o_proj")
    value = attention.v_proj if hasattr(attention, "v_proj") else attention.qkv_proj
    if value is None or getattr(attention.config, "num_kv_shared_layers", None):
        raise refusal("its values are shared with its keys or with other layers")
    if not all(type(linear) is nn.Linear and is_plain(linear.weight) for linear in (value, output)):
        raise refusal("its weights are quantized or wrapped by an adapter")
    if value.weight.is_meta or output.weight.is_meta:
        raise refusal("its weights are offloaded")
    parts = {name for name, _ in (*attention.named_children(), *attention.named_parameters(recurse=False))} - _HARMLESS
    queries = output.in_features // shape.value_dim * shape.key_dim
    doubled = getattr(getattr(attention, "q_proj", None), "out_features", queries) != queries
    if doubled or any("gate" in name or name == "g_proj" for name in parts):
        raise refusal("an output gate stands between attention and o_proj")
    if any("norm" in name for name in parts):
        raise refusal("a norm acts on its values")
    if parts or getattr(attention.config, "clip_qkv", None):
        raise refusal(f"its attention's {min(parts, default='clip_qkv')} may act on the values")
    rows = shape.kv_heads * shape.value_dim  # the last ones of a fused qkv_proj
    return [tensor.detach()[-rows:] for tensor in (value.weight, value.bias) if tensor is not None], output.weight


def _same(ours: Tensor | None, theirs: Tensor | None) -> bool:
    return ours is theirs or (ours is not None and theirs is not None and torch.equal(ours.cpu(), theirs.cpu()))
