import dataclasses

import pytest

from oscar_kv import OscarError
from oscar_kv.attention import Windows
from oscar_kv.cache.budget import GIB, Costs, NativeStates
from oscar_kv.serving import fixed_slots
from tests.serving.configs import qwen3_8b

BF16 = 36 * 8 * 256 * 2
QWEN3_8B = Costs(
    token=BF16 * 9 // 64, bf16_token=BF16, windows=320 * BF16, table=0, sink=64 * BF16, fixed=GIB * 7 // 10
)


@pytest.mark.parametrize("gib", [40, 58, 115])
def test_the_default_cap_leaves_6_5_times_the_tokens_of_bf16(gib):
    requests = fixed_slots.default_requests(qwen3_8b(), Windows(), gib * GIB, 1, 40960)
    assert fixed_slots.capacity(gib * GIB, QWEN3_8B, requests, 2048)[0] >= 6.5 * gib * GIB / BF16


@pytest.mark.parametrize("longest", [2048, 8192, 32768])
def test_a_short_limit_on_the_context_runs_more_requests_than_bf16(longest):
    requests = fixed_slots.default_requests(qwen3_8b(), Windows(), 58 * GIB, 1, longest)
    _, running, best = fixed_slots.capacity(58 * GIB, QWEN3_8B, requests, longest)
    assert running >= 0.9 * best and running > 58 * GIB // (longest * BF16)


def test_the_windows_never_take_more_than_half():
    assert fixed_slots.default_requests(qwen3_8b(), Windows(), 58 * GIB, 1, 64) == 29 * GIB // QWEN3_8B.windows


@pytest.mark.parametrize("decode", [0, 2**17, 2**22])
def test_no_cap_runs_more_requests_than_the_best(decode):
    cost = dataclasses.replace(QWEN3_8B, prefill=GIB // 5, decode=decode)
    *_, best = fixed_slots.capacity(58 * GIB, cost, 8, 2048)
    running = [fixed_slots.capacity(58 * GIB, cost, cap, 2048)[1] for cap in range(8, 1200)]
    assert max(running) == running[best - 8] == best


def test_what_cannot_be_planned():
    with pytest.raises(OscarError, match="windows of 1024 requests would fill"):
        fixed_slots.capacity(40 * GIB, QWEN3_8B, 1024, 2048)
    with pytest.raises(OscarError, match="full attention in every layer"):
        fixed_slots.capacity(40 * GIB, Costs(1, 1, 1, 1, 1, 1, native=NativeStates(1)), 8, 2048)
