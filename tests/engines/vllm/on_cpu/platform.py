import dataclasses
import os

import torch
from vllm.platforms import interface
from vllm.platforms.cpu import CpuPlatform
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from on_cpu import lmcache_bridge


class Platform(CpuPlatform):
    """Where vLLM's CPU platform differs from CUDA's and need not, this follows CUDA's."""

    has_graphs = False
    update_block_size_for_backend = classmethod(interface.Platform.update_block_size_for_backend.__func__)

    @classmethod
    def pre_register_and_update(cls, parser=None):
        lmcache_bridge.install()

    @classmethod
    def import_kernels(cls):
        torch.ops._C.init_cpu_memory_env = lambda nodes: None  # NUMA binding
        torch.cuda.get_device_capability = lambda *_: (9, 0)  # Triton's attention asks
        _mend_the_interpreter()

    @classmethod
    def register_triton_kernel_overrides(cls):
        from vllm.utils import cpu_resource_utils
        from vllm.v1.sample.ops import topk_topp_sampler

        from on_cpu import offload

        offload.install()
        lmcache_bridge.install()
        if "TEST_STAND_INS" in os.environ:  # in a server's worker, where no test can install them
            import pytest

            from on_cpu import stand_ins

            stand_ins.install(pytest.MonkeyPatch())
        super().register_triton_kernel_overrides()
        cpu_resource_utils.get_worker_memory_nodes = lambda _: [0]  # or each replica wants a NUMA node of its own
        topk_topp_sampler.HAS_TRITON = False  # that kernel fails in the interpreter
        topk_topp_sampler.apply_top_k_top_p_cpu = topk_topp_sampler.apply_top_k_top_p_pytorch  # needs the CPU build
        if os.environ.get("TEST_INDEXER"):
            from on_cpu import indexer

            indexer.install()

    @classmethod
    def get_attn_backend_cls(cls, *_, attn_selector_config, **__):
        if attn_selector_config.use_mla:
            return "on_cpu.latent.Backend"
        return AttentionBackendEnum.TRITON_ATTN.get_path()

    @classmethod
    def support_static_graph_mode(cls):
        return cls.has_graphs

    @classmethod
    def get_global_graph_pool(cls):
        return None

    @classmethod
    def check_and_update_config(cls, config):
        if config.cache_config.kv_offloading_size or config.kv_transfer_config:
            from on_cpu import offload

            offload.install()
        config.parallel_config.worker_cls = "vllm.v1.worker.cpu_worker.CPUWorker"
        config.compilation_config.custom_ops = ["none"]
        config.compilation_config.pass_config.fuse_norm_quant = False
        config.compilation_config.pass_config.fuse_act_quant = False
        os.environ["LOCAL_WORLD_SIZE"] = str(config.parallel_config.tensor_parallel_size)


def _mend_the_interpreter():
    """It gives a mask that was made from a scalar the wrong type, and sets itself up again for every call."""
    from triton.runtime import interpreter
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def boolean(mask):
        return TensorHandle(mask.data.astype(bool), mask.dtype)

    load, store = InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store
    InterpreterBuilder.create_masked_load = lambda own, at, mask, *rest: load(own, at, boolean(mask), *rest)
    InterpreterBuilder.create_masked_store = lambda own, at, new, mask, *rest: store(own, at, new, boolean(mask), *rest)

    set_up, done = interpreter._patch_lang, set()

    def set_up_once(kernel):
        if kernel.__module__ not in done:
            done.add(kernel.__module__)
            set_up(kernel)
        return interpreter._LangPatchScope()

    interpreter._patch_lang = set_up_once
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)  # a third of its time
