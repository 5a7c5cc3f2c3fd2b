"""Folding a profile's value matrices into a transformers model."""

from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel

from oscar_kv.cache.folding import fold_output_projection, fold_value_projection
from oscar_kv.engines.transformers.routing import RoutedCache
from oscar_kv.errors import OscarError
from oscar_kv.models import decoder_of
from oscar_kv.models.state import Fold, state_of
from oscar_kv.models.weights import checksums, same_samples, sample
from oscar_kv.profile import ModelIdentity, Profile, Shape
from oscar_kv.profile.identity import attention_modules, is_plain

_TOKENS = ("input_ids", "inputs_embeds")
_OUTPUTS = ("o_proj", "dense", "out_proj")
# Whatever else an attention module holds might act on the values, so it rules folding out.
_HARMLESS = {"q_proj", "k_proj", "v_proj", "qkv_proj", *_OUTPUTS, "q_norm", "k_norm", "q_layernorm", "k_layernorm"}
_HARMLESS |= {"sinks", "rotary_fn", "rotary_emb", "resid_dropout", "qk_norm"}


def fold_model(model: Any, identity: ModelIdentity, profile: Profile) -> Fold:
    """Change the weights in place, after checking every layer."""
    modules, state = attention_modules(model), state_of(model)
    targets = {index: _targets(modules.get(index), identity.shape(index)) for index in profile.layers}
    names = ("v_proj", "qkv_proj", *_OUTPUTS)
    linears = [(modules[index], name) for index in targets for name in names if hasattr(modules[index], name)]
    before = {weight: checksums(weight) for owner, name in linears for weight in getattr(owner, name).parameters()}
    state.fold = Fold(identity, None, before)  # matches no profile, so a model left half folded is refused
    with torch.inference_mode():  # may change weights that were made in either mode
        for index, (values, output) in targets.items():
            codec = profile.layers[index].value
            folded = [
                *(fold_value_projection(tensor, codec) for tensor in values),
                fold_output_projection(output, codec),
            ]
            for tensor, new in zip((*values, output), folded, strict=True):
                tensor.copy_(new)
    state.fold = Fold(identity, profile, before)
    guard = _Guard(linears, state.fold.token)
    decoder_of(model).register_forward_pre_hook(guard.before, with_kwargs=True)
    decoder_of(model).register_forward_hook(guard.after, with_kwargs=True)
    for part in model.modules():
        if isinstance(part, PreTrainedModel):
            vars(part)["save_pretrained"] = _refuse_saving
    return state.fold


class _Guard:
    """Hooks that refuse adapters, weights and native caches that were made for the unfolded values.

    They stay after `disable`, as the fold does.
    """

    def __init__(self, linears: list[tuple[nn.Module, str]], token: str) -> None:
        self._linears, self._token = linears, token
        self._samples = self._sample()

    def before(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if torch.compiler.is_compiling():
            return
        cache = next((value for value in (*args, *kwargs.values()) if isinstance(value, Cache)), None)
        tokens = next(value for value in (*args, *map(kwargs.get, _TOKENS), torch.empty(0, 0)) if value is not None)
        known = getattr(cache, "_oscar_kv_fold", None) == self._token
        decoding = known and tokens.shape[1] == 1  # sampling the weights would make each step wait for the GPU
        wrapped = any(type(getattr(owner, name)) is not nn.Linear for owner, name in self._linears)
        if wrapped or not (decoding or same_samples(self._samples, self._sample())):
            raise OscarError(
                "An adapter or new weights reached v_proj or o_proj after the values were folded into them. "
                "Load the model again, and leave fold_values off or merge the adapter first."
            )
        if not (known or cache is None or isinstance(cache, RoutedCache)) and cache.get_seq_length():
            raise OscarError(
                "This cache was not filled by the model with its values folded. Start a new one, or load the model "
                "again and leave fold_values off."
            )

    def after(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        for value in (*args, *kwargs.values(), *(output.values() if isinstance(output, dict) else output)):
            if isinstance(value, Cache):
                value._oscar_kv_fold = self._token

    def _sample(self) -> Tensor:
        weights = (weight for owner, name in self._linears for weight in getattr(owner, name).parameters())
        return sample(weight for weight in weights if not weight.is_meta)


def _refuse_saving(*args: Any, **kwargs: Any) -> NoReturn:
    raise OscarError(
        "This model's values are folded, so its weights fit neither its profile nor its adapters. "
        "Load the model again, and save it before you use fold_values."
    )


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
