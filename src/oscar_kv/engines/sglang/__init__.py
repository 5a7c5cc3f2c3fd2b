"""The SGLang plugin. It only translates between SGLang and `oscar_kv.serving`.

`cpu`, `drafts`, `requests` and `support` can be imported without SGLang. `upstream` has all that the rest take from it.
"""


def register() -> None:
    """The entry point, which SGLang calls in each of its processes."""
    from oscar_kv.engines.sglang import patches

    patches.register()
