"""The vLLM plugin. vLLM pages the history and keeps the sinks; the exact windows are rows of our own.

`steps` and `support` can be imported without vLLM.
"""


def register() -> None:
    """The entry point, which vLLM calls in each of its processes."""
    from oscar_kv.engines.vllm import patches

    patches.register()
