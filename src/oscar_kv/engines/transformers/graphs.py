"""Decoding from a CUDA graph. Launching a step's kernels from Python takes several times as long as running them."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from oscar_kv.attention.cuda.graph import Graph
from oscar_kv.cache.growing import GrowingCache
from oscar_kv.cache.layout import Step
from oscar_kv.engines.transformers.generation import extras, rope_switch
from oscar_kv.errors import OscarError
from oscar_kv.models import cache_argument
from oscar_kv.printing import say

_FEWEST = 8  # steps that repay a recording
_AHEAD = 512  # tokens for which room is made at once, since a buffer that grows needs a new recording
_said: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()


class Decoder:
    """The steps of one `generate`. The graph ends with the call, so it cannot outlive the weights that it reads.

    The host plans each step as ever and writes the plan into the same buffers; only the model's work is replayed.
    """

    def __init__(self, model: Any, cache: Any, eager: Callable[..., Any], steps: int) -> None:
        self._model, self._cache, self._eager, self._left = model, cache, eager, steps
        self._packed: GrowingCache = cache._packed
        self._possible = steps > _FEWEST
        self._warm = 0  # eager steps since the prompt, which is the first
        self._inputs: dict[str, Any] = {}
        self._graph: Graph | None = None
        self._addresses: list[tuple[int, torch.Size]] = []
        self._room = 0  # the column up to which it is reserved
        self._output: Callable[..., Any] = dict
        self._cache_argument = cache_argument(model, cache)
        # A window that does not slide is refused where it ends, by a check on the host.
        self._window = getattr(model.config.get_text_config(decoder=True), "sliding_window", None)

    def __call__(self, **inputs: Any) -> Any:
        ids, columns = inputs.get("input_ids"), self._packed.layout.columns
        self._left -= 1
        if ids is None or ids.shape[1] != 1 or not columns or columns == self._window:
            self._warm = 0
        elif self._possible and self._warm == 2:  # the first eager token has built the kernels
            return self._decode(inputs)
        output = self._eager(**inputs)
        self._warm, self._output = min(self._warm + 1, 2), type(output)
        if self._possible and self._warm == 2:
            self._possible = on_gpu(self._packed) and self._allows(_obstacle(self._model, self._cache, inputs, output))
        return output

    def _decode(self, inputs: dict[str, Any]) -> Any:
        packed = self._packed
        with packed.pool.lock:  # no fork may move the buffers between the look at them and the launch
            if packed.layout.columns >= self._room:
                tokens = min(self._left + 1, _AHEAD)
                self._room = packed.layout.columns + tokens
                packed.reserve(tokens)
            packed.require_whole()
            # A replay runs no hook that could plan the step. `generate` adds no padding, so its mask is not read.
            step = packed.begin(1, [sequence.gaps for sequence in packed.layout.sequences])
            self._cache._running = id(self)
            try:
                logits = self._run(step, inputs)
            finally:
                self._cache._running = None
            packed.commit(step, inputs["input_ids"])
        return self._output(logits=logits, **self._cache_argument)

    def _run(self, step: Step, inputs: dict[str, Any]) -> Tensor:
        packed, changing = self._packed, {name: inputs[name] for name in ("input_ids", "position_ids")}
        packed.layout.batch(step, device := next(iter(packed.devices.values())))
        addresses = [(buffer.data_ptr(), buffer.shape) for buffer in (*packed.buffers, *packed.layout.inputs)]
        if self._graph is not None and addresses == self._addresses:
            for name, tensor in changing.items():
                self._inputs[name].copy_(tensor)
            return self._graph.replay()
        self._graph, self._addresses = None, addresses
        self._inputs = inputs | {name: tensor.to(device, copy=True) for name, tensor in changing.items()}
        self._inputs["attention_mask"] = None
        self._graph = self._record(step, device)
        return self._model(**self._inputs).logits if self._graph is None else self._graph.replay()

    def _record(self, step: Step, device: torch.device) -> Graph | None:
        for again in (False, True):
            # The allocator cannot give back its cached blocks during a recording. From PyTorch 2.13 on it does not know
            # of ours and tries, so a lack of memory may come as any error of CUDA's.
            if again:
                torch.cuda.empty_cache()
            try:
                self._cache._recorded = True
                return Graph(device, lambda: self._model(**self._inputs).logits)
            except (RuntimeError, OscarError) as error:  # nothing has run, and a fault that is not the graph's recurs
                step.attended.clear()
                cause = str(error).strip().partition("\n")[0][:120].rstrip(".")
                cause = "too little GPU memory is free" if isinstance(error, torch.OutOfMemoryError) else cause
            finally:
                self._cache._recorded = False
        self._possible = self._allows(f"its step cannot be recorded ({cause})")
        return None

    def _allows(self, obstacle: str | None) -> bool:
        if obstacle and obstacle not in (said := _said.setdefault(self._model, set())):
            said.add(obstacle)
            say(f"oscar-kv: this model decodes without CUDA graphs, which is slower, because {obstacle}.")
        return obstacle is None


def on_gpu(packed: GrowingCache) -> bool:
    return any(device.type == "cuda" for device in packed.devices.values())


def _obstacle(model: Any, cache: Any, inputs: dict[str, Any], output: Any) -> str | None:
    """Why a CUDA graph would be wrong for this model, if it would. A host sync shows only during capture."""
    packed, modules = cache._packed, list(model.modules())
    devices = {*packed.devices.values(), *(weight.device for weight in model.parameters())}
    hooks = [hook for part in modules for hook in (*part._forward_pre_hooks.values(), *part._forward_hooks.values())]
    hooks += [*_global_forward_pre_hooks.values(), *_global_forward_hooks.values()]
    others = extras(inputs) + extras({name: value for name, value in output.items() if name != "logits"})
    if len(cache.layers) > len(packed.spec.layers):
        return "it has sliding or linear layers"
    if packed.index_keys:
        return "its index keys grow with every token"
    if len(devices) > 1:
        return "it is offloaded, or spread over several devices"
    if packed.path == "torch":
        return "attention takes the PyTorch path"
    if rope_switch(model.config):
        return "its RoPE changes with the length"
    if any(not str(getattr(hook, "__module__", "")).startswith(("oscar_kv.", "transformers.")) for hook in hooks):
        return "it has forward hooks, which a graph would skip"
    if others or inputs.get("position_ids") is None:
        return f"its steps involve {others[0]}" if others else "it takes no position_ids"
    return None
