"""The vLLM plugin. vLLM pages the history and keeps the sinks; the exact windows are in a buffer of our own."""

VLLM_VERSION = "0.35.0"
RELEASE = f"vLLM {VLLM_VERSION}"


def register() -> None:
    """The entry point, which vLLM calls in each of its processes."""
    from oscar_kv.engines.vllm import patches

    patches.register()
