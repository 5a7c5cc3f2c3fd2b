"""The checks and defaults that go with `--kv-cache-dtype int2`, at four points of SGLang's handling of its flags."""

import json
import logging
from collections.abc import Callable
from typing import Any

import torch

from oscar_kv.attention import PAGE
from oscar_kv.cache.budget import GIB
from oscar_kv.engines.sglang import cpu, speculation, support
from oscar_kv.engines.sglang.configs import plain_config, tokenizer_loader
from oscar_kv.engines.sglang.support import BACKEND, BACKEND_ARGUMENTS
from oscar_kv.engines.sglang.upstream import (
    declare_resolution,
    get_config,
    is_hybrid_swa_model,
    mambaish_config,
    model_config_of,
    resolving_view,
)
from oscar_kv.errors import OscarError
from oscar_kv.models import explained, quantization_of
from oscar_kv.serving import cards, checks, start
from oscar_kv.serving.settings import DTYPE, read_settings

log = logging.getLogger("sglang.oscar_kv")
_SIZING_GRAPHS = ("cuda_graph_max_bs_decode", "cuda_graph_bs_decode", "max_running_requests", "speculative_algorithm")


def check_flags(server_args: Any) -> None:
    given = resolving_view(server_args)
    support.require_features(given)
    if given.page_size is not None and (given.page_size < PAGE or given.page_size.bit_count() > 1):
        raise OscarError(
            f"The 2-bit cache cannot use --page-size {given.page_size}. Use a power of two from {PAGE} up."
        )
    page_size, chunk = given.page_size or PAGE, given.chunked_prefill_size or 0
    if chunk > 0 and chunk % page_size:
        raise OscarError(f"--chunked-prefill-size {chunk} is not whole pages. Use a multiple of {page_size}.")
    backends = {name: getattr(given, name) for name in BACKEND_ARGUMENTS}
    unused = [f"--{name.replace('_', '-')} {value}" for name, value in backends.items() if value not in (None, BACKEND)]
    ratios = ("mamba_full_memory_ratio", "swa_full_tokens_ratio")  # the cap on running requests sizes those pools
    unused += [f"--{name.replace('_', '-')}" for name in ratios if getattr(given, name) is not None]
    if names := ", ".join([*unused, *read_settings().without_effect]):
        log.warning("oscar-kv: these have no effect, as the cache has its own kernels and format: %s", names)
    chosen: dict[str, Any] = dict.fromkeys(backends) | {"attention_backend": BACKEND}
    if given.enable_hierarchical_cache:  # whole pages, whose numbers SGLang then hands over on the host
        chosen |= {"hicache_io_backend": "direct", "hicache_mem_layout": "page_first_direct"}
    if given.speculative_algorithm:
        chosen |= speculation.defaults(given)
    declare_resolution(server_args, "oscar_kv", page_size=page_size, device=_device(given), **chosen)
    support.require_chains(resolving_view(server_args))


def _device(given: Any) -> str | None:
    """Check the cards, and choose the CPU if there is none. None leaves the choice to SGLang."""
    ranks = given.tp_size * given.dp_size * given.pp_size
    if (given.device or "").startswith("cuda") or (given.device is None and torch.cuda.is_available()):
        checks.require_cards(given.base_gpu_id, given.gpu_id_step, max(1, ranks // given.nnodes))
    elif given.device is None and not torch.accelerator.is_available():
        if ranks > 1:
            raise OscarError("PyTorch sees no GPU. Check the driver, or leave out --tp-size and its like for the CPU.")
        log.warning("oscar-kv: PyTorch sees no GPU, so this server runs on the CPU, slowly.")
        return "cpu"
    return given.device


def check_model(server_args: Any) -> None:
    """Check the config before SGLang's rules for the model do: they would blame an unknown backend."""
    given = resolving_view(server_args)
    overrides = json.loads(given.json_model_override_args)
    with explained(given.model_path):
        config = plain_config(given, get_config(given.model_path, given.trust_remote_code, given.revision, overrides))
    checks.require_model(config, "SGLang")
    if any(name.startswith("rope_") for name in overrides):
        log.warning("oscar-kv: RoPE is overridden. A profile that was calibrated without that may fit less well.")
    if config.model_type == "phi":  # SGLang's prefill graphs would swap two of that model's arguments
        declare_resolution(server_args, "oscar_kv", cuda_graph_backend_prefill="disabled")
    if given.device == "cpu":
        declare_resolution(server_args, "oscar_kv", **cpu.defaults(given, config))
    elif torch.cuda.is_available() and not any(getattr(given, name) for name in _SIZING_GRAPHS):
        card = torch.cuda.get_device_properties(given.base_gpu_id).total_memory / GIB
        declare_resolution(server_args, "oscar_kv", cuda_graph_max_bs_decode=cards.graph_requests(card))


def apply_model_rules(server_args: Any, rules: Callable[[Any], None]) -> None:
    """Run SGLang's rules for the model. Those for sliding layers must see Triton, the backend that will run them."""
    model = model_config_of(server_args)
    is_recurrent = mambaish_config(model) is not None
    if is_recurrent or is_hybrid_swa_model(model.hf_config.architectures, model.hf_text_config):
        support.require_hybrid(resolving_view(server_args), is_recurrent)
    if model.is_multimodal:
        support.refuse_distribution(resolving_view(server_args), "a model that takes images")
    if model.is_hybrid_swa:
        declare_resolution(server_args, "oscar_kv", attention_backend="triton")
    rules(server_args)
    if model.is_hybrid_swa:
        declare_resolution(server_args, "oscar_kv", attention_backend=BACKEND)


def check_outcome(server_args: Any) -> None:
    """SGLang derives some settings from others, so check what came out. Then see to the profile."""
    final, model = resolving_view(server_args), model_config_of(server_args)
    support.require_features(final)
    support.require_chains(final)
    if final.dp_size > 1:  # until now it may have been an older way to say --attn-dp-size
        support.refuse_distribution(final, "--dp-size")
    if final.kv_cache_dtype != DTYPE or {getattr(final, name) for name in BACKEND_ARGUMENTS} - {None} != {BACKEND}:
        raise OscarError("SGLang chose another cache or attention backend for these flags. Start with fewer of them.")
    if final.cuda_graph_config.prefill.backend not in ("disabled", "breakable"):
        raise OscarError("The 2-bit cache plans each prefill on the host. Use --cuda-graph-backend-prefill breakable.")
    support.refuse_variable("SGLANG_ENABLE_POST_CAPTURE_KV_SIZING", "cannot be resized later")
    if final.device == "cuda" and (chunk := support.chunk_size(model)) % final.page_size:
        raise OscarError(
            f"SGLang's FlashAttention needs this model's attention chunks of {chunk} tokens to be whole pages of "
            f"{final.page_size}. Use a --page-size from {PAGE} that divides them, or another --kv-cache-dtype."
        )
    where = {"revision": final.revision, "download_dir": final.download_dir}
    where["tokenizer"] = tokenizer_loader(final.tokenizer_path, final.trust_remote_code)
    config = plain_config(final, model.hf_config)
    inside = final.load_format != "dummy" and final.startup_weight_load_mode == "serial"  # the weights are there
    inside = inside and final.pp_size == 1  # of all layers
    if final.quantization and not quantization_of(config):  # and they must be the checkpoint's
        inside = False
    start.prepare(final.model_path, config, model.dtype, on_gpu=final.device == "cuda", inside=inside, **where)
