"""The rounding error of live traffic."""

import numpy as np
import pytest
import torch

from oscar_kv.attention import BlockTable, LayerSpec, PrefillBatch, QueryRange, Windows
from oscar_kv.cache import drift
from oscar_kv.cache.packed import PackedCache
from oscar_kv.cache.spec import CacheSpec
from oscar_kv.codec.error import relative_error
from oscar_kv.codec.synthetic import random_layer_codec


@pytest.mark.parametrize("folded", [False, True])
def test_drift_is_the_error_of_the_latest_tokens_at_a_steady_rate(folded):
    codec, reports = random_layer_codec(32, 2), []
    spec = CacheSpec({0: LayerSpec(codec, 2, Windows(), torch.float32)}, {0: codec})
    cache = PackedCache(spec.with_folded_values() if folded else spec)
    store = cache.bind_layer(0, *spec.layers[0].allocate(8, 2, "cpu"))
    table = BlockTable(64 * torch.arange(8, dtype=torch.int32).flip(0).repeat(2, 1), 64)
    sampler = drift.DriftSampler(cache, table, lambda *report: reports.append(report))
    rows = torch.randn(2, 2, 500, 32, generator=torch.Generator().manual_seed(0))
    keys, values = rows[0], rows[1] @ codec.value.forward if folded else rows[1]
    slots = np.array([1])
    sampler.before_step(slots, np.array([400]), np.array([0, 0]), 400)
    store.write(keys.transpose(0, 1), values.transpose(0, 1), PrefillBatch(table, (QueryRange(1, 0, 500),)))

    for _ in range(3 * drift.INTERVAL):
        sampler.settle()
        sampler.before_step(slots, np.array([420]), np.array([0, 400]), 0)  # too few exact tokens to sample
    sides = zip((codec.key, codec.value), rows[:, :, 336:400], strict=True)
    expected = [float(relative_error(exact, side.decode(*side.encode(exact)))) for side, exact in sides]
    assert reports == [pytest.approx((0, *expected), rel=1e-3)]
    for _ in range(10 * drift.INTERVAL):
        sampler.settle()
        sampler.before_step(slots, np.array([500]), np.array([0, 400]), 0)
    assert len(reports) == 11
