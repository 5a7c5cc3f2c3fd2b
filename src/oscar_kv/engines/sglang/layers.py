"""What one dummy run shows of the model: that the cache would ignore nothing, and whether values may be folded."""

import contextlib
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from oscar_kv.engines.sglang.dummy_run import AttentionCall, DummyRun, blocks_of
from oscar_kv.engines.sglang.latent import expanded_of, is_latent
from oscar_kv.engines.sglang.upstream import ModelRunner, UnquantizedLinearMethod, context
from oscar_kv.errors import OscarError
from oscar_kv.models import attention_layers, readers
from oscar_kv.profile import ModelIdentity
from oscar_kv.profile.profile import spans
from oscar_kv.serving.value_path import ValuePath, first_of
from oscar_kv.serving.weights import Attention, without_lora

_TOKENS = range(3, 19)
_DROPPED = ("softcap", "s_aux", "position_bias", "alibi")  # by SGLang's transformers backend
_FIX = "Use another --kv-cache-dtype."


@dataclass(frozen=True)
class Layers:
    packed: dict[int, Attention]
    local: dict[int, int]  # the elements of a token, in each sliding or chunked layer that has keys of its own
    why_not_foldable: str | None


def examine(dummy_run: DummyRun, runner: ModelRunner, config: Any, has_final_weights: bool) -> Layers:
    """Run a few tokens, refuse what the cache cannot serve, and describe the layers. `config` is transformers'."""
    stage, calls = range(runner.layer_info.start_layer, runner.layer_info.end_layer), list[AttentionCall]()
    packed = [index for index in attention_layers(config) if index in stage or context.get_parallel().pp_size == 1]
    blocks = blocks_of(runner.model)
    paths = {index: _ValuePath(*blocks.get(index, (None, None))) for index in packed}

    def watch(call: AttentionCall) -> None:
        calls.append(call)
        if call.index in paths and not call.is_reader:
            paths[call.index].see(call.values, call.output)

    with contextlib.ExitStack() as stack:
        _refuse_dropped(stack)
        for path in paths.values():
            path.hook(stack)
        dummy_run.run(_TOKENS, watch)
    _require_layers(runner, packed, set(readers(config).values()), calls)
    owners = {call.index: call for call in calls if not call.is_reader}
    if context.get_parallel().attn_dp_size > 1:
        heads = ModelIdentity.from_config(config).shape(packed[0]).query_heads
        if owners[packed[0]].queries.shape[1] * context.get_parallel().attn_tp_size != heads:
            raise OscarError("SGLang's code for this model has no data-parallel attention. Leave out --attn-dp-size.")
    read = {call.index for call in calls if call.is_reader}
    blocked = [index for index, path in paths.items() if not path.is_direct or index in read]
    return Layers(
        {index: path.describe(owners[index], has_final_weights) for index, path in paths.items()},
        {index: call.keys[0].numel() + call.values[0].numel() for index, call in owners.items() if index not in paths},
        f"layer {blocked[0]} does more with its values than attend to them" if blocked else None,
    )


def _require_layers(runner: ModelRunner, packed: list[int], shared: set[int], calls: list[AttentionCall]) -> None:
    owners = [call.index for call in calls if not call.is_reader]
    if wrong := [index for index in packed if owners.count(index) != 1]:
        raise OscarError(f"In SGLang layers {spans(wrong)} do not attend exactly once through its cache. {_FIX}")
    pooled = runner.layer_info.swa_attention_layer_ids if runner.is_hybrid_swa else []
    for call in calls:
        is_packed, first = call.index in packed, calls[[other.index for other in calls].index(call.index)]
        if is_packed and call.is_local:
            raise OscarError(f"SGLang gives layer {call.index} a window that the model's config does not. {_FIX}")
        if not is_packed and not call.is_local and not (call.layer.sliding_window_size > 0 or call.layer.use_irope):
            raise OscarError(f"SGLang ignores the window that the model's config gives layer {call.index}. {_FIX}")
        if is_packed == (call.index in pooled):
            raise OscarError(f"SGLang does not keep this model's sliding and full layers in separate pools. {_FIX}")
        if is_packed and call.is_reader and (call.index not in shared or _settings(call) != _settings(first)):
            raise OscarError(f"A later layer reads layer {call.index} in a way that the cache does not know. {_FIX}")
    if hasattr(runner.model, "attention_instances") and len(calls) < len(runner.model.attention_instances):
        raise OscarError(
            "SGLang's transformers backend keeps no state for this model's layers without attention. "
            "Use a model that SGLang implements itself."
        )


def _settings(call: AttentionCall) -> tuple[Any, ...]:
    scoring = call.scoring
    return call.queries.shape, scoring.scale, scoring.softcap, scoring.sink_logits is None or id(scoring)


def _refuse_dropped(hooks: contextlib.ExitStack) -> None:
    """Refuse arguments of attention that the transformers backend drops: it passes on only q, k, v and the scale."""
    if (original := ALL_ATTENTION_FUNCTIONS.get("sglang")) is None:
        return

    def checked(module: Any, *arguments: Any, **options: Any) -> Any:
        if dropped := [name for name in _DROPPED if options.get(name) is not None]:
            raise OscarError(
                f"SGLang's transformers backend would drop this model's `{dropped[0]}` from attention. "
                "Use a model that SGLang implements itself."
            )
        return original(module, *arguments, **options)

    ALL_ATTENTION_FUNCTIONS["sglang"] = checked
    hooks.callback(ALL_ATTENTION_FUNCTIONS.update, sglang=original)


class _ValuePath(ValuePath):
    def __init__(self, block: Any, layer: Any) -> None:
        super().__init__(block, layer.tp_v_head_num * layer.v_head_dim if layer else 0)
        self._keys, self._latent = first_of(block, "k_proj", "kv_b_proj"), block if is_latent(block) else None

    def describe(self, call: AttentionCall, has_final_weights: bool) -> Attention:
        keys, values, bias = weight_of(self._keys), weight_of(self.values), None
        key_rows, rows = call.keys[0].numel(), call.values[0].numel()
        if values is None or not self.arrived:  # which rows are whose is not known
            keys, values = keys if self._latent else None, None
        else:
            keys, values = values[-rows - key_rows : -rows] if self._keys is None else keys, values[-rows:]
            if (bias := without_lora(self.values).bias) is not None:
                bias = bias.data[-rows:]
        if keys is not None and call.convention.splits_pairs:
            keys = call.convention.in_order(keys.T.unflatten(1, call.keys.shape[1:])).flatten(1).T
        heads, output = call.queries.shape[1], weight_of(self.output)
        expanded = expanded_of(self._latent, call.queries.dtype) if self._latent and has_final_weights else None
        return Attention(heads, call.scoring, keys, values, bias, output, call.convention, expanded=expanded)


def weight_of(module: Any) -> Tensor | None:
    """A projection's or an embedding's weight [out, in], or None if it is quantized or packed."""
    module = without_lora(module)
    plain = hasattr(module, "num_embeddings") or type(getattr(module, "quant_method", None)) is UnquantizedLinearMethod
    usable = plain and hasattr(module, "weight") and not getattr(module, "use_intel_amx_backend", False)
    return module.weight.data if usable else None
