"""One pass of a few tokens, which proves that the cache would ignore nothing that a model's attention does."""

import weakref
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from oscar_kv.attention.partial import attend, chosen_mask
from oscar_kv.errors import OscarError
from oscar_kv.models.intercept import Interceptor, chosen_of, eager_of, intercepting, scoring_of
from oscar_kv.models.latent import Expansion
from oscar_kv.models.layers import attention_layers, readers
from oscar_kv.models.loading import cache_argument, decoder_of, evaluating, input_device
from oscar_kv.profile import ModelIdentity

_TOKENS = 6
_TOLERANCE = 1e-2  # relative; TF32 products stay below it
_ROUNDING = 0.1  # relative, of a projection whose inputs are rounded to 8 bits
_passed: weakref.WeakSet[Any] = weakref.WeakSet()


def require_plain_attention(model: Any) -> None:
    """Each packed layer must give its cached keys and values, untouched, to causal softmax attention, once."""
    if (decoder := decoder_of(model)) in _passed:
        return
    check = _AttentionCheck(model)
    ids = torch.arange(_TOKENS, device=input_device(model))[None]
    try:
        with evaluating(decoder), intercepting(decoder, check):
            decoder(input_ids=ids, use_cache=True, **cache_argument(decoder, check.cache))
    except (OscarError, ImportError, torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:  # a model that wants other inputs, or a cache of its own, fails with any type
        cause = " ".join(str(error).split())[:200].rstrip(".")
        raise check.refusal(f"it does not read plain text into transformers' own cache ({cause})") from error
    if check.waiting:
        index = min(check.waiting)
        if index in check.cache.returned or not check.cache.returned:
            raise check.refusal(f"layer {index} does not use transformers' attention interface")
        raise check.refusal(f"layer {index} does not attend to the text")
    _passed.add(decoder)


class _Cache(DynamicCache):
    def __init__(self, config: Any) -> None:
        super().__init__(config=config)
        self.returned: dict[int, Any] = {}

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        self.returned[layer_idx] = super().update(key_states, value_states, layer_idx, *args, **kwargs)
        return self.returned[layer_idx]


class _AttentionCheck(Interceptor):
    def __init__(self, model: Any) -> None:
        config, self._name = model.config, type(model).__name__
        self._sources = {index: index for index in attention_layers(config)} | readers(config)
        self._identity, self.cache, self.waiting = ModelIdentity.from_config(config), _Cache(config), set(self._sources)

    def refusal(self, reason: str) -> OscarError:
        return OscarError(f"The cache cannot serve this {self._name}: {reason}. Use transformers' own cache.")

    def mask(self, native: str, **arguments: Any) -> Any:
        return super().mask("eager", **arguments)

    def attention(self, native: str, module: Any, *args: Any, **options: Any) -> tuple[Tensor, Tensor | None]:
        backend = "eager" if eager_of(module) else "sdpa"  # the model's own code says what it means
        if (index := getattr(module, "layer_idx", None)) in self._sources:
            if reason := self._fault(index, backend, module, args, options):
                raise self.refusal(f"layer {index} {reason}")
            self.waiting.remove(index)
        return super().attention(backend, module, *args, **options)

    def _fault(self, index: int, backend: str, module: Any, args: Any, options: dict[str, Any]) -> str | None:
        queries, keys, values, *rest = args
        if options.get("is_causal", getattr(module, "is_causal", None)) is False:
            return "attends to later tokens too"
        if index not in self.waiting:
            return "attends more than once in a pass"
        cached = self.cache.returned.get(self._sources[index])
        if cached is not None and self._identity.latent:
            if cached[0].shape[1] > 1:
                return "caches its latent expanded, as sparse attention does before transformers 5.18"
            cached = cached[::-1]
            intact = _expands(module, cached, keys, values)
        else:
            intact = cached is not None and _same(keys, cached[0]) and _same(values, cached[1])
        if cached is None or not intact:
            return "changes its keys or values between the cache and attention"
        found, given = (*cached[0].shape[1::2], cached[1].shape[3]), self._identity.shape(index)[1:]
        if found != given or keys.shape[:3] != values.shape[:3]:
            return f"has the KV heads, key size and value size {found}, and its config says {given}"
        # Made-up numbers show what the weights at hand might hide.
        generator = torch.Generator().manual_seed(0)
        made = [torch.randn(each.shape, generator=generator, device="cpu") for each in (queries, keys, values)]
        scoring = scoring_of(queries, options)
        made[0] *= 2 / (scoring.scale * keys.shape[3] ** 0.5)
        made[0][..., 0], made[1][..., 0] = 0, 8
        made[0][..., 1::2, 0] = 5 / scoring.scale  # 40 more on every score of some queries, which a cap notices
        made = [each.bfloat16().to(queries.device, torch.float32) for each in made]
        rest = [each.float() if isinstance(each, Tensor) and each.is_floating_point() else each for each in rest]
        with torch.autocast(queries.device.type, enabled=False):
            theirs = super().attention(backend, module, *made, *rest, **options)[0]
            visible = None if (chosen := chosen_of(module, options)) is None else chosen_mask(chosen[0], _TOKENS)
            ours = attend(made[0][0], made[1][0], made[2][0], scoring, causal=True, visible=visible).finish(scoring)
        if theirs.numel() != ours.numel() or not (theirs.reshape(ours.shape) - ours).norm() <= _TOLERANCE * ours.norm():
            return "has a bias or a mask of its own, or is not softmax attention"
        return None


def _expands(module: Any, cached: tuple[Tensor, ...], keys: Tensor, values: Tensor) -> bool:
    """Whether attention gets what `Expansion` makes of the cached rotary key and latent."""
    if not hasattr(module, "kv_b_proj"):
        return False
    ours = Expansion.of(module, values, cached[1]).expand(cached[0][0].float(), cached[1][0].float())
    return all(
        own.shape == theirs.shape and not (own - theirs).norm() > _ROUNDING * own.norm()
        for own, theirs in zip(ours, (keys[0], values[0]), strict=True)
    )


def _same(given: Tensor, cached: Tensor) -> bool:
    """A shared layer's may have moved to the reader's device."""
    return given is cached or (given.device != cached.device and given.shape == cached.shape)
