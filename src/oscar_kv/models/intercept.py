"""Replacing a transformers model's attention and mask functions, for one thread at a time.

transformers picks the attention and mask functions by a name in the model's config. That name is swapped only while
some thread intercepts, and every other thread's calls go on to the implementation that the model had.
"""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from oscar_kv.attention import Scoring
from oscar_kv.attention.partial import chosen_mask
from oscar_kv.errors import OscarError
from oscar_kv.profile.identity import is_sparse

_PREFIX = "oscar_kv|"
_SPARSE = "flash|"  # with this in the name, a sparse model passes its chosen tokens on, and makes no mask of them


class Interceptor:
    """The base class passes every call on. `native` names the model's own implementation."""

    def attention(self, native: str, module: Any, *args: Any, **options: Any) -> tuple[Tensor, Tensor | None]:
        """`args` start with the queries, keys and values [batch, heads, tokens, D] and the mask."""
        if native in ("eager", "sdpa") and (chosen := chosen_of(module, options)) is not None:
            args = (*args[:3], _only_chosen(args[3], chosen, args[1]), *args[4:])
        # FlashAttention reads its own name from the config.
        unswitched = Overlay(module, config=Overlay(getattr(module, "config", None), _attn_implementation=native))
        return ALL_ATTENTION_FUNCTIONS.get_interface(native, eager_of(module))(unswitched, *args, **options)

    def mask(self, native: str, **arguments: Any) -> Any:
        return ALL_MASK_ATTENTION_FUNCTIONS[native](**arguments) if native in ALL_MASK_ATTENTION_FUNCTIONS else None


class Overlay:
    """An object with some attributes replaced."""

    def __init__(self, base: Any, **replaced: Any) -> None:
        self.__dict__.update(replaced, _base=base)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._base, name)


_NOBODY = Interceptor()
_lock = threading.Lock()
# From (thread, model's id, interceptor's class) to the config's id and the interceptor, oldest first.
_active: dict[tuple[int, int, type], tuple[int, Interceptor]] = {}


def eager_of(module: Any) -> Callable[..., Any] | None:
    """The attention function that stands beside an attention module's class."""
    return inspect.unwrap(type(module).forward).__globals__.get("eager_attention_forward")


def scoring_of(queries: Tensor, options: dict[str, Any]) -> Scoring:
    return Scoring(options.get("scaling") or queries.shape[-1] ** -0.5, options.get("softcap"), options.get("s_aux"))


def chosen_of(module: Any, options: dict[str, Any]) -> Tensor | None:
    """With sparse attention, the columns [batch, tokens, k] that each query may attend to. -1 is none."""
    return options["indices"] if options.get("indices") is not None and is_sparse(module.config) else None


def _only_chosen(mask: Tensor | None, chosen: Tensor, keys: Tensor) -> Tensor:
    visible = chosen_mask(chosen, keys.shape[2])[:, None]
    if mask is not None and mask.dtype == torch.bool:
        return mask & visible
    return torch.where(visible, keys.new_zeros(()) if mask is None else mask, torch.finfo(keys.dtype).min)


@contextlib.contextmanager
def intercepting(model: Any, interceptor: Interceptor) -> Iterator[None]:
    try:
        start(model, interceptor)
        yield
    finally:
        stop(model, type(interceptor))


def start(model: Any, interceptor: Interceptor) -> None:
    """Send this thread's attention in `model` to the interceptor."""
    config, key = _text_config(model), (threading.get_ident(), id(model), type(interceptor))
    with _lock:
        _active.pop(key, None)
        _active[key] = id(config), interceptor
        _rename(config, _register(_native(config), is_sparse(config)))


def stop(model: Any, kind: type[Interceptor]) -> None:
    """Undo `start`, if there was one."""
    if _active:
        config = _text_config(model)
        with _lock:
            _active.pop((threading.get_ident(), id(model), kind), None)
            if all(used != id(config) for used, _ in _active.values()):
                _rename(config, _native(config))


def _text_config(model: Any) -> Any:
    # `get_text_config` costs as much as a small layer, and only composite models need it.
    return model.config.get_text_config(decoder=True) if model.config.sub_configs else model.config


def _native(config: Any) -> str:
    return str(config._attn_implementation or "eager").removeprefix(_PREFIX).removeprefix(_SPARSE)


def _rename(config: Any, name: str) -> None:
    config._attn_implementation_internal = name  # the setter would rename a vision tower's too
    if config._attn_implementation != name:
        raise OscarError(
            "This transformers chooses its attention in an unknown way. Install one that oscar-kv supports."
        )


@functools.cache
def _register(native: str, sparse: bool) -> str:
    name = _PREFIX + _SPARSE * sparse + native
    AttentionInterface.register(name, _dispatch("attention", native))
    AttentionMaskInterface.register(name, _dispatch("mask", native))
    return name


def _dispatch(method: str, native: str) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        thread = threading.get_ident()
        ours = [interceptor for (owner, *_), (_, interceptor) in _active.copy().items() if owner == thread]
        return getattr(ours[-1] if ours else _NOBODY, method)(native, *args, **kwargs)

    return call
