"""Everything that is changed in transformers: two hooks on a model, and wrappers around its class's generation.

The wrappers stand on the class, so they keep no model alive. They pass on every call that has nothing to do with us.
"""

import collections
import inspect
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.utils.hooks import RemovableHandle
from transformers import Cache, PreTrainedModel

from oscar_kv.engines.transformers.prompt_learning import is_prefix
from oscar_kv.engines.transformers.routing import RoutedCache, Router, cache_among, refuse_compiling
from oscar_kv.errors import OscarError
from oscar_kv.models import cache_argument, decoder_of, intercept
from oscar_kv.models.attention_check import require_plain_attention
from oscar_kv.models.loading import is_evaluating
from oscar_kv.printing import say
from oscar_kv.serving.patching import Patches, wrap

Method = Callable[..., Any]
NewCache = Callable[[Any, bool], RoutedCache]  # from a model, and whether a pass is to see it as decoding would

_PATCHES = Patches("transformers", "transformers of a version that oscar-kv supports")
_MIXIN = "generation.utils:GenerationMixin."
_ATTACHMENT = "_oscar_kv_attachment"
_lock = threading.RLock()


@dataclass(eq=False)
class _Attachment:
    """The hooks of one model or inner model. Its class stays patched until no instance has any."""

    kind: type
    hooks: list[RemovableHandle]
    new_cache: NewCache | None = None  # from `enable`

    def __setstate__(self, state: dict[str, Any]) -> None:  # the model is being copied
        vars(self).update(state)
        _patch_class(self)


_users: collections.defaultdict[type, weakref.WeakSet[_Attachment]] = collections.defaultdict(weakref.WeakSet)
_patched: dict[type, dict[str, tuple[Method, Method | None]]] = {}  # each wrapper, and the class's own method if any


def attach(model: Any) -> None:
    """Hook the model and its inner models, once. Callers may run an inner one without the language-model head."""
    if _ATTACHMENT in vars(model):
        return
    parts = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    require_plain_attention(model)
    with _lock:
        for part in parts:
            if _ATTACHMENT not in vars(part):
                _patch_class(attachment := _Attachment(type(part), []))
                attachment.hooks.append(part.register_forward_pre_hook(_before, with_kwargs=True))
                attachment.hooks.append(part.register_forward_hook(_after, with_kwargs=True, always_call=True))
                vars(part)[_ATTACHMENT] = attachment


def set_default(model: Any, new_cache: NewCache) -> None:
    """For its inner models too, since PEFT calls the outer one's `forward` without its hooks."""
    for part in (model, model.base_model, decoder_of(model)):
        if _ATTACHMENT in vars(part):
            vars(part)[_ATTACHMENT].new_cache = new_cache


def detach(model: Any) -> None:
    with _lock:
        for part in model.modules():
            if (attachment := vars(part).pop(_ATTACHMENT, None)) is not None:
                intercept.stop(part, Router)  # an interrupt skips `_after`
                for hook in attachment.hooks:
                    hook.remove()
                _unpatch_class(attachment)


def _patch_class(attachment: _Attachment) -> None:
    with _lock:
        kind = attachment.kind
        if kind not in _patched and issubclass(kind, transformers.GenerationMixin):
            _PATCHES.check()  # against the base class, as a subclass may take *args
            _PATCHES.resolve(_MIXIN + "_prefill")
            _patched[kind] = {}
            for target, patch in _PATCHES.hooks.items():
                name = target.removeprefix(_MIXIN)
                _patched[kind][name] = wrap(getattr(kind, name), patch), vars(kind).get(name)
                setattr(kind, name, _patched[kind][name][0])
        _users[kind].add(attachment)


def _unpatch_class(attachment: _Attachment) -> None:
    kind = attachment.kind
    _users[kind].discard(attachment)
    for name, (wrapper, own) in ({} if _users[kind] else _patched.pop(kind, {})).items():
        if vars(kind).get(name) is not wrapper:  # another library has wrapped it since, and it is harmless there
            continue
        if own is None:
            delattr(kind, name)
        else:
            setattr(kind, name, own)


def _default_of(model: Any) -> NewCache | None:
    return getattr(vars(model).get(_ATTACHMENT), "new_cache", None)


def _with_default_cache(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any] | None:
    """For an enabled model's inference pass that brings no cache: all its arguments by name, and a new cache."""
    new_cache = _default_of(module)
    if new_cache is None or (module.training and (torch.is_grad_enabled() or not kwargs.get("use_cache"))):
        return None
    native = next((value for value in (*kwargs.values(), *args) if isinstance(value, Cache)), None)
    if native is not None and (torch.compiler.is_compiling() or not is_prefix(native, module)):
        return None
    refuse_compiling()
    if is_evaluating.get():
        return None
    given = dict(zip(inspect.signature(module.forward).parameters, args, strict=False)) | kwargs
    given = {name: value for name, value in given.items() if name not in ("cache", "past_key_values")}
    cache, wanted = new_cache(module, True), given.get("use_cache")
    if native is not None:
        cache._hold_prefix(native, module.dtype)
    elif not (getattr(decoder_of(module).config, "use_cache", True) if wanted is None else wanted):
        cache._hidden_by, positions = id(module), given.get("position_ids")
        # Without a cache or a mask, transformers takes positions that start again for several sequences in one row.
        if given.get("attention_mask") is None and positions is not None and (positions.diff() < 0).any():
            raise OscarError("OscarCache cannot hold several sequences in one row. Pad them, or call oscar_kv.disable.")
    return given | {"use_cache": True} | cache_argument(module, cache)


def _before(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    if (named := _with_default_cache(module, args, kwargs)) is not None:
        args, kwargs = (), named
    if (cache := cache_among(args, kwargs)) is not None:
        refuse_compiling()
        cache._enter(module, kwargs | {"input_ids": args[0]} if args and isinstance(args[0], Tensor) else kwargs)
        intercept.start(module, Router(cache))
    elif not torch.compiler.is_compiling():
        intercept.stop(module, Router)  # an interrupt skips `_after`
    return args, kwargs


def _after(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
    if (cache := cache_among(args, kwargs)) is not None and not torch.compiler.is_compiling():
        intercept.stop(module, Router)
        cache._exit(module, output is not None)
        if cache._hidden_by == id(module) and isinstance(output, dict):
            return type(output)(**{name: value for name, value in output.items() if value is not cache})
        if cache._hidden_by == id(module) and isinstance(output, tuple):
            return tuple(value for value in output if value is not cache)
    return output


@_PATCHES.around(_MIXIN + "generate")
def _generate(original: Method, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Roll a used cache back to what it shares with the prompt. `generate` assumes that it is a prefix."""
    if (cache := cache_among((), kwargs)) is None:
        return original(model, *args, **kwargs)
    given = dict(zip(("inputs", "generation_config"), args, strict=False)) | kwargs
    with cache._generating(model, given if given.get("inputs") is None else given | {"input_ids": given["inputs"]}):
        return original(model, *args, **kwargs)


@_PATCHES.around(_MIXIN + "_prepare_generation_config")
def _prepare_config(original: Method, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A checkpoint's `use_cache: false` or `cache_implementation` yields to our cache. Only the call's own counts."""
    settings, inputs = original(model, *args, **kwargs)
    if _default_of(model) or cache_among((), kwargs) is not None:
        settings.use_cache = kwargs.get("use_cache") is not False
        if settings.cache_implementation == model.generation_config.cache_implementation:
            settings.cache_implementation = kwargs.get("cache_implementation")
    return settings, inputs


@_PATCHES.around(_MIXIN + "_prepare_cache_for_generation")
def _prepare_cache(
    original: Method, model: Any, /, generation_config: Any, model_kwargs: dict[str, Any], *args: Any, **kwargs: Any
) -> Any:
    """Where `generate` would make a native cache, an enabled model makes ours. A draft model keeps the native one."""
    settings, inputs = generation_config, model_kwargs  # callers may use transformers' names
    new_cache, (name,) = _default_of(model), cache_argument(model, None)
    if new_cache and inputs.get(name) is None and settings.use_cache is not False and not settings.is_assistant:
        if settings.cache_implementation in (None, "dynamic"):
            inputs[name] = new_cache(model, False)
            return None
        say(f"oscar-kv: this call asks for the {settings.cache_implementation!r} cache, so it is not packed.")
    return original(model, settings, inputs, *args, **kwargs)


class _StandIn(intercept.Overlay):
    """The model as `generate`'s loop sees it: calls go to the cache's stepper."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._base)

    def __call__(self, **inputs: Any) -> Any:
        # PEFT's prefix tuning replaces an empty cache with a native one that holds its learned keys and values.
        for name, value in inputs.items():
            if isinstance(value, Cache) and value is not self.routed:
                self.routed._hold_prefix(value, self.dtype)
                inputs[name] = self.routed
        return self.stepper(**inputs)

    def _prefill(self, *args: Any, **kwargs: Any) -> Any:
        return type(self._base)._prefill(self, *args, **kwargs)


@_PATCHES.around(_MIXIN + "_sample")
@_PATCHES.around(_MIXIN + "_beam_search")
def _loop(original: Method, model: Any, /, input_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
    """The cache runs the steps, so that it can read a long prompt in chunks and decode from a graph."""
    cache = cache_among((), kwargs)
    if cache is None or type(model) is _StandIn or "generation_config" not in kwargs:
        return original(model, input_ids, *args, **kwargs)

    def run(model: Any, *args: Any, **kwargs: Any) -> Any:
        stepper = cache._stepper(model, kwargs["generation_config"], input_ids.shape[1], kwargs)
        return original(_StandIn(model, routed=cache, stepper=stepper), *args, **kwargs)

    return _checked_loop(run, model, input_ids, *args, **kwargs)


@_PATCHES.around(_MIXIN + "_assisted_decoding")
def _checked_loop(original: Method, model: Any, /, input_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`model.generate(..., cache=OscarCache.load(...))` looks `generate` up before `_generate` wraps it."""
    if (cache := cache_among((), kwargs)) is None:
        return original(model, input_ids, *args, **kwargs)
    given = kwargs | {"input_ids": input_ids, "position_ids": None}  # by now `generate` has added its own
    if (length := getattr(kwargs.get("generation_config"), "_mask_length", 0)) > input_ids.shape[1]:
        given["attention_mask"] = input_ids.new_ones(1, length)  # and has dropped a mask without padding
    with cache._generating(model, given):
        return original(model, input_ids, *args, **kwargs)


@_PATCHES.around(_MIXIN + "prepare_inputs_for_generation")
def _prepare_inputs(original: Method, model: Any, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """Phi-3 drops its cache where its RoPE changes, to start over on a native one. Start over on ours instead."""
    inputs = original(model, *args, **kwargs)
    name = next((name for name, value in kwargs.items() if isinstance(value, RoutedCache)), None)
    if name is None or cache_among((), inputs) is not None:
        return inputs
    inputs = original(model, *args, **kwargs | {name: None, "next_sequence_length": None})
    ids, mask = inputs.get("input_ids"), inputs.get("attention_mask")
    if ids is None or (mask is not None and mask.shape[1] != ids.shape[1]):
        raise OscarError("This model changes its RoPE here and must read the sequence again. Pass all its tokens.")
    kwargs[name].reset()
    return inputs | {name: kwargs[name]}


@_PATCHES.around(_MIXIN + "init_continuous_batching")
def _start_batching(original: Method, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Refuse continuous batching, which would ignore our cache without a word."""
    # The cache is in a caller's arguments. `model.generate_batch(..., past_key_values=OscarCache(model, ...))`
    # has looked its method up before any wrapper exists, so only this later call can be caught.
    frame, ours = inspect.currentframe(), _default_of(model) is not None
    while frame is not None and not ours:
        named = frame.f_code.co_name in ("_start_batching", "generate", "generate_batch")
        ours = named and isinstance(given := frame.f_locals.get("kwargs"), dict) and cache_among((), given) is not None
        frame = frame.f_back
    if ours:
        raise OscarError(
            "Continuous batching has a paged cache of its own, and would ignore OscarCache. "
            "Use model.generate with a padded batch, or `oscar-kv serve`."
        )
    return original(model, *args, **kwargs)
