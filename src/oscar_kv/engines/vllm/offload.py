"""vLLM's own offloading, to host memory and from there to files."""

from oscar_kv.engines.vllm import upstream
from oscar_kv.engines.vllm.sink_first import SinkFirst


class OffloadingConnector(SinkFirst, upstream.OffloadingConnector):
    """vLLM looks for this name."""
