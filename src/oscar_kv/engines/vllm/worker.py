"""Describes vLLM's loaded model and its settings to `oscar_kv.serving`."""

import os
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from oscar_kv.cache import stored
from oscar_kv.cache.spec import CacheSpec
from oscar_kv.calibration.capture import output_projection
from oscar_kv.engines.vllm import connectors, upstream
from oscar_kv.engines.vllm.backend import Impl
from oscar_kv.engines.vllm.folding import why_not_foldable
from oscar_kv.engines.vllm.mla import AbsorbedMLA
from oscar_kv.errors import OscarError
from oscar_kv.models import attention_layers, readers
from oscar_kv.models.latent import Expansion
from oscar_kv.profile import ModelIdentity, Profile
from oscar_kv.serving import checks, profiles, start, weights
from oscar_kv.serving.cache import ServerCache
from oscar_kv.serving.expanded import Expanded
from oscar_kv.serving.identity import hides_weights, model_digest
from oscar_kv.serving.metrics import Metrics
from oscar_kv.serving.settings import read_settings
from oscar_kv.threads import one_thread


@dataclass(frozen=True)
class Opened:
    cache: ServerCache
    profile: Profile
    names: dict[str, int]  # each packed layer's index, by vLLM's name for it
    is_first: bool  # of the engine's ranks
    folding: str  # for the log
    namespace: str | None  # names all that decides the blocks' bytes, if they leave the server


def is_packed(layer: dict[str, Any]) -> bool:
    """Decide from the arguments of vLLM's attention layer. `open_cache` checks that all the packed ones were found."""
    own = layer.get("attn_backend")  # DiffKV is plain attention, with values of another size than the keys
    if layer.get("attn_type", "decoder") != "decoder" or not (own is None or own.get_name().endswith("_DIFFKV")):
        return False
    model = upstream.get_current_vllm_config().model_config
    window = layer.get("per_layer_sliding_window") or layer["cache_config"].sliding_window
    if window and window < model.max_model_len:
        return False
    return _index(layer["prefix"]) in attention_layers(model.hf_config) or is_reader(layer)


def is_reader(layer: dict[str, Any]) -> bool:
    """Whether it attends to an earlier packed layer's keys and values."""
    sources = readers(upstream.get_current_vllm_config().model_config.hf_config)
    return _index(layer["prefix"]) in sources


@checks.with_a_servers_fix()
@one_thread()
def open_cache(config: upstream.VllmConfig, model: torch.nn.Module, device: torch.device) -> Opened:
    """Check the profile, fold, and build the cache, to which vLLM gives its blocks later."""
    own, group, stages = config.model_config, upstream.get_tp_group(), upstream.get_pp_group()
    parallel = config.parallel_config
    blocks = {layer: block for block in model.modules() if (layer := _packed_layer(block)) is not None}
    names = {layer.layer_name: _index(layer.layer_name) for layer in blocks}
    sources, each = readers(own.hf_config), 2 if own.hf_text_config.model_type == "longcat_flash" else 1
    stage = range(*(each * end for end in own.get_layers_start_end_indices(parallel)))
    if sorted(names.values()) != [index for index in [*attention_layers(own.hf_config), *sources] if index in stage]:
        raise OscarError("vLLM builds this model's attention in a way of its own. Use another --kv-cache-dtype.")
    if not names:
        raise OscarError("A pipeline stage has no full-attention layer. Lower --pipeline-parallel-size.")
    blocks = {layer: block for layer, block in blocks.items() if names[layer.layer_name] not in sources}
    convention = weights.Convention(any(hasattr(one, "permute_qk_weight_for_rotary") for one in model.modules()))
    layers = {names[layer.layer_name]: _attention(block, layer, convention) for layer, block in blocks.items()}
    identity = ModelIdentity.from_config(own.hf_config)
    if not (group.rank_in_group or config.load_config.load_format == "dummy"):
        identity = weights.identify(own.hf_text_config, _embedding(model), layers)

    def gather(value: Any) -> list[Any]:
        return [one for ranks in _gather(stages, _gather(group, value)) for one in ranks]

    if parallel.distributed_executor_backend == "ray" != parallel.data_parallel_backend:  # only rank 0 ran a launcher
        request = profiles.request_of(own.model, read_settings(), own.revision)
        profiles.hand_round(request, group.rank_in_group + stages.rank_in_group, gather)
    loaded = start.Loaded(
        model=own.model,
        revision=own.revision,
        config=own.hf_config,
        identity=identity,
        layers=layers,
        why_not_foldable=why_not_foldable(config, {names[layer.layer_name]: blocks[layer] for layer in blocks}, device),
        dtype=own.dtype,
        device=device,
        rank=group.rank_in_group,
        ranks=group.world_size,
        gather=gather,
        decode_len=1 + config.num_speculative_tokens,
    )
    profile, spec, page_bytes = start.paged_spec(loaded)
    for layer in blocks:
        packed = spec.layers[names[layer.layer_name]]
        expected = packed.kv_heads, *(side.head_dim for side in packed.sides)
        if (layer.num_kv_heads, layer.head_size, layer.head_size_v) != expected:
            raise OscarError(f"vLLM reshapes the heads of {layer.layer_name}. Use another --kv-cache-dtype.")
    exports = connectors.kinds(config.kv_transfer_config) - {"offload"}
    digest = _digest(config, model) if exports else None
    spec, folding = start.fold(loaded, spec)
    namespace = digest and _namespace(config, spec, page_bytes, loaded, digest)
    labels = {"model_name": own.served_model_name, "tp_rank": str(loaded.rank)}
    labels["dp_rank"] = str(parallel.data_parallel_index)
    labels |= {"pp_rank": str(stages.rank_in_group)} if stages.world_size > 1 else {}
    reports = os.path.isdir(os.environ.get("PROMETHEUS_MULTIPROC_DIR", ""))  # only on the API server's machine
    cache = ServerCache(
        spec,
        layers,
        page_bytes=page_bytes,
        request_slots=config.scheduler_config.max_num_seqs,
        context=own.max_model_len + loaded.decode_len,
        device=device,
        metrics=Metrics(profile, spec.windows, labels) if reports else None,
    )
    return Opened(cache, profile, names, not (loaded.rank or stages.rank_in_group), folding, namespace)


def _gather(group: Any, value: Any) -> list[Any]:
    values = [value] * group.world_size
    torch.distributed.all_gather_object(values, value, group=group.cpu_group)
    return values


def _digest(config: upstream.VllmConfig, model: torch.nn.Module) -> str:
    if hides_weights(model, "local_num_experts") or config.offload_config.prefetch.offload_group_size:
        raise OscarError(
            "vLLM keeps some of this model's weights where the 2-bit cache cannot hash them, so blocks could reach "
            "another model. Use another --moe-backend and no --offload-group-size, or no --kv-transfer-config."
        )
    own, drafts = config.model_config, config.speculative_config
    rope = str(getattr(own.hf_text_config, "rope_parameters", ""))
    longest = own.max_model_len if "longrope" in rope or "dynamic" in rope else None  # which their angles depend on
    return model_digest(model, own.hf_config, [own.quantization, longest, drafts and (drafts.method, drafts.model)])


def _namespace(config: upstream.VllmConfig, spec: CacheSpec, page_bytes: int, loaded: start.Loaded, digest: str) -> str:
    """The same on all ranks, as every rank's weights shape each key."""
    cache = config.cache_config
    layout = page_bytes, cache.block_size, spec.windows.bits, spec.windows.entry_size
    states = cache.mamba_cache_dtype, cache.mamba_ssm_cache_dtype
    own = stored.namespace(spec, ModelIdentity.from_config(loaded.config), layout=layout, states=states, weights=digest)
    return f"oscar-kv-{stored.digest({}, ' '.join(loaded.gather(own)))}"


def _index(name: str) -> int:
    return upstream.extract_layer_index(name, 2)  # LongCat's names have a second number: it attends twice in a block


def _packed_layer(block: torch.nn.Module) -> upstream.Attention | None:
    layer = getattr(block, "attn", getattr(block, "mla_attn", None))
    return layer if isinstance(getattr(layer, "impl", None), Impl) else None


def _attention(block: torch.nn.Module, layer: upstream.Attention, convention: weights.Convention) -> weights.Attention:
    keys, values, bias = _weight(getattr(block, "kv_b_proj", None)), None, None
    rows, projection = layer.num_kv_heads * layer.head_size, getattr(block, "qkv_proj", None)
    if (qkv := _weight(projection)) is not None and layer.head_size == layer.head_size_v:
        keys, values, bias = qkv[-2 * rows : -rows], qkv[-rows:], weights.without_lora(projection).bias
        bias = None if bias is None else bias.data[-rows:]
        if convention.splits_pairs:  # as vLLM's loader of Llama 4 does
            keys = convention.in_order(keys.T.unflatten(1, (layer.num_kv_heads, -1))).flatten(1).T
    output = _weight(output_projection(block))
    is_sparse, expanded, scoring = layer.impl.chosen is not None, None, layer.impl.scoring
    if isinstance(layer, AbsorbedMLA) and not is_sparse:
        expanded = Expanded(Expansion(layer.to_latent, layer.to_values.mT), layer.to_latent.dtype)
    return weights.Attention(layer.num_heads, scoring, keys, values, bias, output, convention, is_sparse, expanded)


def _weight(projection: Any) -> Tensor | None:
    """The matrix [out, in], or None if it is quantized or packed, or if its ranks exchange what it multiplies."""
    module = weights.without_lora(projection)
    if type(getattr(module, "quant_method", None)) is not upstream.UnquantizedLinearMethod:
        return None
    if module.tp_size > 1 and (
        getattr(module, "gather_output", False) or not getattr(module, "input_is_parallel", True)
    ):
        return None
    shape = tuple(getattr(module, f"{side}_size_per_partition", None) for side in ("output", "input"))
    return module.weight.data if module.weight.shape == shape else None


def _embedding(model: torch.nn.Module) -> Tensor | None:
    tables = [one for one in model.modules() if isinstance(one, upstream.VocabParallelEmbedding)]
    tables = [one for one in tables if not isinstance(one, upstream.ParallelLMHead)]
    return tables[0].weight.data if len(tables) == 1 and hasattr(tables[0], "weight") else None
