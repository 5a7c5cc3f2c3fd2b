"""Three names that vLLM no longer has, without which LMCache 0.5.7 does not load beside it, with any cache."""

import importlib
import os
import sys


def install():
    if "TEST_LMCACHE_BRIDGE" not in os.environ:
        return
    from vllm.v1 import kv_cache_interface
    from vllm.v1.core.sched.output import CachedRequestData

    def spec(group):
        own = type("AttentionSpec", (), {"prefix_cacheable": group.prefix_cacheable, "block_size": group.block_size})
        return own()

    kv_cache_interface.get_kv_cache_spec_kind = lambda _: kv_cache_interface.KVCacheSpecKind.FULL_ATTENTION
    kv_cache_interface.KVCacheGroup.kv_cache_spec = property(spec)
    CachedRequestData.resumed_req_ids = frozenset()
    wrapper = "vllm.distributed.kv_transfer.kv_connector.v1.lmcache_mp_connector"  # it needs 0.5.8 to choose this one
    sys.modules[wrapper] = importlib.import_module("lmcache.integration.vllm.lmcache_mp_connector")
