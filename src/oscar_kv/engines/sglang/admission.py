"""Hooks that make SGLang accept only the requests that its scheduler will run.

SGLang accepts a request as long as the pool, but schedules one only with a page to spare after rounding its prompt up
to pages. In between, an answer is cut short, or the request heads the queue for ever and blocks all others.
"""

from collections.abc import Callable
from typing import Any

from sglang.srt.runtime_context import get_schedule

from oscar_kv.cache.budget import SPARE_PAGES


def length_limits(original: Callable[..., tuple[int, int]], context: int, pool: int, **options: Any) -> tuple[int, int]:
    """The most tokens of a request with its answer, and of its prompt."""
    total, prompt = original(context, pool, **options)
    room = pool - SPARE_PAGES * get_schedule().page_size
    return min(total, room), min(prompt, room - 1)


def is_projected(original: Callable[..., bool], adder: Any, request: Any) -> bool:
    """SGLang fits `ignore_eos` requests around each other by a stricter sum, which a lone one need not meet."""
    company = adder.can_run_list or (adder.running_batch is not None and adder.running_batch.reqs)
    return bool(company) and original(adder, request)
