"""The memory of the layers that keep their stock state, as SGLang spends it."""

from oscar_kv.attention import PAGE
from oscar_kv.cache.budget import Stock

SLOTS = 5  # of recurrent state for each request, with the prefix cache and the overlap scheduler
_RETIRED_EVERY = 128  # tokens that pass out of a window before their pages are freed


def recurrent(slot_bytes: int, slots: int = SLOTS) -> Stock:
    return Stock(request=slots * slot_bytes, fixed=slot_bytes)  # padding takes a slot


def sliding(token_bytes: int, window: int, chunk: int, page_size: int = PAGE, caches_prefixes: bool = True) -> Stock:
    """Each request has its own window, and the prefix cache one more. A prefill holds its whole chunk."""

    def size(tokens: int) -> int:
        return (-(-tokens // page_size) + 1) * page_size * token_bytes

    return Stock(request=size(window + _RETIRED_EVERY) + caches_prefixes * size(window), fixed=size(chunk + page_size))
