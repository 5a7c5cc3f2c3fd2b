"""LMCache's server, through its own connector."""

import copy
from typing import Any

from oscar_kv.engines.vllm import upstream
from oscar_kv.engines.vllm.sink_first import SinkFirst

_Base = upstream.resolve("distributed.kv_transfer.kv_connector.v1.lmcache_mp_connector:LMCacheMPConnector")


class LMCacheMPConnector(SinkFirst, _Base):  # type: ignore[misc, valid-type]
    """vLLM looks for this name."""

    def __init__(self, vllm_config: upstream.VllmConfig, role: Any, kv_cache_config: upstream.KVCacheConfig) -> None:
        config = copy.copy(vllm_config)
        config.kv_events_config = None  # its events would show a router the tokens that `SinkFirst` makes up
        super().__init__(config, role, kv_cache_config)

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        """The windows' layer is a second view of the same blocks, which LMCache would copy too."""
        super().register_kv_caches({name: kv_caches[name] for name in self._history.layer_names})
