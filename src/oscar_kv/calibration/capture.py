"""Run a model and watch the queries, keys and values that reach its attention, after norms and RoPE."""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from oscar_kv.attention import Scoring
from oscar_kv.calibration.stretch import Stretch
from oscar_kv.errors import OscarError
from oscar_kv.models import attention_layers, evaluating, input_device, is_latent, readers
from oscar_kv.models.intercept import Interceptor, chosen_of, intercepting, scoring_of
from oscar_kv.models.latent import Expansion
from oscar_kv.profile.identity import attention_modules

_PROJECTIONS = ("o_proj", "dense", "out_proj")


@dataclass(frozen=True, eq=False)
class Activations:
    """One sequence in one layer. The first three tensors are float32 [heads, tokens, D]."""

    layer: int
    queries: Tensor
    keys: Tensor
    values: Tensor
    scoring: Scoring
    # Where there is a model: attention's output [1, tokens, heads, D], as autograd knows it; the layer's output
    # projection; and that projection's input, which differs from the output where a gate stands between them.
    output: Tensor | None = None
    projection: Callable[[Tensor], Tensor] | None = None
    gated: Tensor | None = None
    grams: Tensor | None = None  # from `projection_grams`, in place of a projection that is spread over ranks
    parts: tuple["Activations", ...] = ()  # where several layers read these keys and values, and count as more heads
    # With MLA: the rotary key and the latent, which are cached, and how they gave the keys and values.
    latent: tuple[Tensor, Tensor] | None = None
    expansion: Expansion | None = None
    chosen: Tensor | None = None  # with sparse attention: the positions [tokens, k] that each query attends to

    @property
    def cached(self) -> tuple[Tensor, Tensor]:
        """The two tensors [cached heads, tokens, D] that the cache stores: keys and values, or MLA's pair."""
        return self.latent or (self.keys, self.values)

    def expanded(self, keys: Tensor | None, values: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        """The errors of attention's keys and values, from those of the cached ones. None is no error."""
        if self.expansion is None:
            return keys, values
        rotary, latent = (
            torch.zeros_like(own) if error is None else error
            for error, own in zip((keys, values), self.cached, strict=True)
        )
        return self.expansion.expand(rotary, latent)


Observer = Callable[[Activations], None]


def require_finite(seen: Activations, dtype: torch.dtype) -> None:
    if not all(tensor.isfinite().all() for tensor in (seen.queries, seen.keys, seen.values)):
        raise OscarError(f"The model's layer {seen.layer} overflows in {dtype}. Load it in bfloat16 or float32.")


def concat_heads(parts: Sequence[Tensor], kv_heads: int, axis: int = 0) -> Tensor:
    """Join several layers' tensors along their query-head `axis`, keeping each GQA group together."""
    return torch.cat([part.unflatten(axis, (kv_heads, -1)) for part in parts], axis + 1).flatten(axis, axis + 1)


def with_readers(observer: Observer, config: Any) -> Observer:
    """Wrap `observer` so that layers which share keys and values reach it as one layer with more query heads."""
    sources, waiting = list(readers(config).values()), collections.defaultdict[int, list[Activations]](list)

    def observe(seen: Activations) -> None:
        if seen.layer not in sources:
            return observer(seen)
        waiting[seen.layer].append(seen)
        if len(waiting[seen.layer]) > sources.count(seen.layer):
            parts = tuple(waiting.pop(seen.layer))
            joined: dict[str, Any] = {
                name: concat_heads([getattr(part, name).to(seen.keys.device) for part in parts], len(seen.keys), axis)
                for name, axis in (("queries", 0), ("output", 2), ("gated", 2))
                if getattr(seen, name) is not None
            }
            observer(dataclasses.replace(seen, parts=parts, **joined))

    return observe


def watch(model: Any, ids: Tensor, observer: Observer, *, offset: int = 0, stretch: Stretch | None = None) -> None:
    """Prefill ids [tokens] at positions from `offset` on, and show `observer` each full-attention layer."""
    ids = ids[None].to(input_device(model))
    positions = torch.arange(offset, offset + ids.shape[1], device=ids.device)[None]
    with watching(model, with_readers(observer, model.config), stretch):
        model(input_ids=ids, position_ids=positions, use_cache=False, logits_to_keep=kept_logits(model, 1))


def kept_logits(model: Any, wanted: int) -> int:
    """The `logits_to_keep` to pass: 0, for all, where KV-sharing layers would skip the tokens without logits."""
    return 0 if readers(model.config) else wanted


@contextlib.contextmanager
def watching(model: Any, observer: Observer, stretch: Stretch | None = None) -> Iterator[None]:
    """Show `observer` each layer during one forward pass over one whole sequence, then remove all hooks."""
    text, sources = model.config.get_text_config(decoder=True), readers(model.config)
    unseen = {*attention_layers(model.config), *sources}
    plain = getattr(model, "_supports_sdpa", False) and not getattr(text, "attn_logit_softcapping", None)

    expanding: dict[nn.Module, Tensor] = {}

    def keep_latent(module: nn.Module, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        expanding[module] = inputs[0].detach()

    def report(module: nn.Module, qkv: list[Tensor], options: dict[str, Any], output: Tensor) -> None:
        if (layer := getattr(module, "layer_idx", -1)) not in unseen:
            return
        queries, keys, values = (tensor.detach()[0].float() for tensor in qkv)
        projection, scoring = output_projection(module), scoring_of(qkv[0], options)
        seen = Activations(sources.get(layer, layer), queries, keys, values, scoring, output, projection)
        if (chosen := chosen_of(module, options)) is not None:
            seen = dataclasses.replace(seen, chosen=chosen[0].to(queries.device))
        require_finite(seen, output.dtype)
        if module in expanding:
            latent = expanding[module][0].float()
            expansion = Expansion.of(module, qkv[2], latent).float()
            rotary = keys[:: len(keys) // len(latent), :, expansion.keys.shape[1] :]
            seen = dataclasses.replace(seen, latent=(rotary, latent), expansion=expansion)
            del expanding[module]

        def deliver(_: Any, inputs: tuple[Tensor, ...]) -> None:
            hook.remove()
            unseen.remove(layer)
            observer(dataclasses.replace(seen, gated=inputs[0].detach().reshape(output.shape)))

        if projection is None:
            unseen.remove(layer)
            observer(seen)
        else:
            hook = undo.enter_context(projection.register_forward_pre_hook(deliver))

    with contextlib.ExitStack() as undo, evaluating(model), intercepting(model, _Watcher(plain, report, stretch)):
        for module in attention_modules(model).values() if is_latent(model.config) else ():
            if hasattr(module, "kv_b_proj"):
                undo.enter_context(module.kv_b_proj.register_forward_pre_hook(functools.partial(keep_latent, module)))
        yield
    if unseen:
        raise OscarError(
            f"Layer {min(unseen)} of this {text.model_type} model does not use transformers' attention interface, "
            "so its keys cannot be seen. Use a supported model family."
        )


def output_projection(attention: nn.Module | None) -> nn.Module | None:
    return next((getattr(attention, part) for part in _PROJECTIONS if hasattr(attention, part)), None)


class _Watcher(Interceptor):
    """Runs SDPA or eager attention in place of the model's own, as those honour every option and have gradients."""

    def __init__(self, plain: bool, report: Callable[..., None], stretch: Stretch | None) -> None:
        self._backend, self._report, self._stretch = "sdpa" if plain else "eager", report, stretch

    def attention(self, native: str, module: Any, *args: Any, **options: Any) -> tuple[Tensor, Tensor | None]:
        result: tuple[Tensor, Tensor | None]
        if self._stretch and (layer := getattr(module, "layer_idx", -1)) in self._stretch.ropes:
            (queries,), (keys,), (values,) = args[:3]
            output = self._stretch.attend(layer, queries, keys, values, scoring_of(queries, options))
            result = output[None].to(queries.dtype).contiguous(), None
        else:
            result = super().attention(self._backend, module, *args, **options)
        self._report(module, args[:3], options, result[0])
        return result

    def mask(self, native: str, **arguments: Any) -> Any:
        return super().mask(self._backend, **arguments)
