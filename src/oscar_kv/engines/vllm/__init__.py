"""The vLLM plugin. Start at `state.py`, which follows one decode step from vLLM's model runner to the kernels."""


def register() -> None:
    """The entry point, which vLLM calls in each of its processes."""
    from oscar_kv.engines.vllm import patches

    patches.register()
