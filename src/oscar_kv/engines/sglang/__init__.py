"""The SGLang plugin. `launch`, `worker`, `model`, `pool` and `backend` import SGLang; the rest work without it."""


def register() -> None:
    """The entry point, which SGLang calls in each of its processes."""
    from oscar_kv.engines.sglang import launch

    launch.register()
