"""vLLM's own offloading, to host memory and from there to files."""

import copy
from pathlib import Path
from typing import Any

from oscar_kv.cache.stored import open_folder
from oscar_kv.engines.vllm import upstream
from oscar_kv.engines.vllm.sink_first import SinkFirst


class OffloadingConnector(SinkFirst, upstream.OffloadingConnector):
    """vLLM looks for this name. Its files reveal prompts and every user may read them, so they get a private folder."""

    def __init__(self, vllm_config: upstream.VllmConfig, role: Any, kv_cache_config: upstream.KVCacheConfig) -> None:
        config = copy.copy(vllm_config)
        config.kv_transfer_config = transfer = copy.deepcopy(config.kv_transfer_config)
        for tier in transfer.kv_connector_extra_config.get("secondary_tiers", ()):
            if "root_dir" in tier:  # or vLLM asks for it
                tier["root_dir"] = str(open_folder(None, Path(tier["root_dir"]), "root_dir"))
        super().__init__(config, role, kv_cache_config)
