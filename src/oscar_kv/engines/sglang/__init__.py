"""The SGLang plugin. It only translates between SGLang and `oscar_kv.serving`.

`cpu`, `requests`, `slots`, `speculation` and `support` need no SGLang. `upstream` has all that the others take from it.
"""


def register() -> None:
    """The entry point, which SGLang calls in each of its processes."""
    from oscar_kv.engines.sglang import patches

    patches.register()
