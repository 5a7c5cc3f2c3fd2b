"""Keys and values of unequal sizes, head size 512 and latents, against the float64 reference."""

import dataclasses
import functools
import os

import pytest
import torch

from oscar_kv import OscarError
from oscar_kv.attention import DecodeBatch, Store, Windows
from oscar_kv.attention.cuda.variant import Format
from oscar_kv.codec import LayerCodec
from oscar_kv.codec.synthetic import random_codec
from tests.attention.reference import Sequences

TOLERANCE = 1e-2
SMALL = Windows(5, 20, spare=2)


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    sizes: tuple[int, int]  # of the keys and the values
    bits: tuple
    heads: int = 1
    share: int = 4
    rounding: str = "feedback"
    group_size: int = 128
    dtype: torch.dtype = torch.bfloat16
    latent: bool = False
    softcap: float | None = None

    def __str__(self):
        return self.name

    @functools.cached_property
    def codec(self):
        draw = functools.partial(random_codec, heads=self.heads, rounding=self.rounding, group_size=self.group_size)
        return LayerCodec(*(draw(self.sizes[side], bits=self.bits[side], seed=side) for side in range(2)))

    def run(self, sequences, codec=None, **settings):
        own = {name: getattr(self, name) for name in ("heads", "share", "dtype", "latent", "softcap")}
        return sequences(codec or self.codec, **own | {"windows": SMALL, "capacity": 256} | settings)


UNEQUAL = Case("192-128", (192, 128), ((1, 4), (2, 1)), heads=2)
WIDE = Case("512", (512, 512), ((4, 1), (1, 2)), heads=2)
LATENT = Case("latent-512", (64, 512), ((4,), (2,)), share=16, latent=True)
SMALL_LATENT = Case("latent-128", (32, 128), ((2,), (2,)), share=7, latent=True)
FUSED = [
    UNEQUAL,
    SMALL_LATENT,
    WIDE,
    LATENT,
    Case("192-128-minmax", (192, 128), (2, 2), heads=2, share=16, rounding="minmax", group_size=64),
    Case("96-64", (96, 64), (2, 4), heads=2, group_size=32, dtype=torch.float16),
    Case("512-minmax", (512, 512), (2, 4), share=8, rounding="minmax", group_size=32, softcap=3.0),
    Case("512-groups", (512, 512), ((2,), (4,)), share=3, group_size=64, dtype=torch.float16),
    Case("latent-512-many", (64, 512), ((1,), (4,)), share=40, latent=True, dtype=torch.float16),
    Case("latent-256", (16, 256), (2, 2), heads=2, share=20, latent=True, softcap=3.0),
    Case("latent-256-one-bit", (32, 256), (4, 1), share=2, group_size=32, latent=True),
    Case("latent-128-one-bit", (48, 128), ((4,), (1,)), share=8, group_size=64, latent=True),
]
UNFUSED = [
    Case("48-64", (48, 64), (2, 4), heads=2, rounding="minmax", group_size=32),
    Case("latent-96", (32, 96), (2, 2), heads=2, rounding="minmax", latent=True),
    Case("384", (384, 384), (2, 2)),
]


@pytest.fixture(params=["emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def fused(request):
    """Builds `Sequences` on the kernels. The emulator takes only the cases that are quick there, unless asked."""
    if request.param == "gpu":
        return functools.partial(Sequences, path="fused", device="cuda")
    case = request.node.callspec.params.get("case", SMALL_LATENT)
    if case not in (UNEQUAL, SMALL_LATENT) and not os.environ.get("OSCAR_KV_TEST_LONG"):
        pytest.skip("each shape is a build of its own; the GPU and OSCAR_KV_TEST_LONG=1 run them all")
    request.getfixturevalue("emulated")
    return functools.partial(Sequences, path="fused", device="cpu")


def check_every_operation(case, run, tolerance):
    errors = [run.prefill({2: 140, 0: 3, 1: 24}), run.decode([0, 2, 1]), run.prefill({1: 9, 2: 17})]
    errors += [run.decode([2, 0], count=3), run.stepwise({2: 30 if run.store.path != "fused" else 2})]
    assert max(errors) < tolerance, errors
    sides = zip((case.codec.key, case.codec.value), run.seen[2], run.stored(2), strict=True)
    for side, exact, stored in sides:
        exact, stored = exact[..., : side.head_dim], stored[..., : side.head_dim]
        ideal = side.decode(*side.encode(exact))
        assert (stored - exact).norm() / (ideal - exact).norm() == pytest.approx(1, abs=0.01)
        assert ((stored - exact).norm(dim=-1) < 1.5 * (ideal - exact).norm(dim=-1).amax()).all()  # decode's too


@pytest.mark.parametrize("path", ["torch", "auto"])
@pytest.mark.parametrize("case", [UNEQUAL, WIDE, FUSED[6], LATENT, *UNFUSED[:2]], ids=str)
def test_every_operation(path, case):
    run = case.run(Sequences, path=path, device="cpu", sinks=True, dtype=torch.float32)
    check_every_operation(case, run, 1e-4)


@pytest.mark.parametrize("case", FUSED, ids=str)
def test_every_operation_fused(fused, case):
    check_every_operation(case, case.run(fused, sinks=True), TOLERANCE)


@pytest.mark.parametrize("case", [SMALL_LATENT, LATENT, WIDE], ids=str)
def test_wide_ragged_batch_with_split_histories(fused, case):
    """Splits have several chunks, the windows take several tiles, and prefill splits a history."""
    run = case.run(fused, rows=19, capacity=1536, windows=Windows(70, 66, spare=2), page_size=128)
    if run.store.pool.is_cpu:
        run.store.write = functools.partial(Store.write, run.store)  # the emulator's is slow
    run.write({row: 1400 if row == 17 else 210 if row % 6 == 1 else row for row in range(19)})
    run.crop(7, 30)
    assert max(run.decode(range(19)), run.prefill({3: 1, 17: 5})) < TOLERANCE


@pytest.mark.parametrize("case", [SMALL_LATENT, LATENT, WIDE], ids=str)
def test_wide_scores_that_keep_rising_and_a_nan(fused, case, monkeypatch):
    """One split has the whole history, whose scores rise by 40 bits, so it must rescale its sums on the way."""
    run = case.run(fused, capacity=1536)
    monkeypatch.setattr(run.store._gpu, "card", dataclasses.replace(run.store._gpu.card, sm_count=1))
    if run.store.pool.is_cpu:
        run.store.write = functools.partial(Store.write, run.store)
    queries, keys, values = run.draw(1600)
    keys[:1500, :, 0], values[1530, :, 0] = torch.linspace(-30, 30, 1500).to(keys)[:, None], torch.nan
    run.write({0: 1500, 1: 100}, (queries, keys, values))
    for count in (1, 3):
        inputs = run.draw(count)
        inputs[0][..., -case.sizes[0]] = 0.46 / run.scoring.scale
        assert run.prefill({0: count}, inputs) < TOLERANCE
    columns = torch.tensor([[1, 2], [101, 1], [0, 0]], dtype=torch.int32, device=keys.device)
    output = run.store.decode(*run.draw(2), DecodeBatch(run.table, *columns), run.scoring)
    assert output[0].isnan().all() and output[1].isfinite().all()


@pytest.mark.skipif(not os.environ.get("OSCAR_KV_TEST_LONG"), reason="set OSCAR_KV_TEST_LONG=1")
@pytest.mark.parametrize("case", [LATENT, WIDE], ids=str)
def test_wide_heads_in_small_shared_memory(emulated, case):
    """Prefill has one consumer, whose warps split the channels, and one tile for each side."""
    emulated.card = dataclasses.replace(emulated.card, architecture=86, shared_bytes=101376)
    run = case.run(Sequences, path="fused", device="cpu", windows=Windows(21, 30), capacity=704)
    Store.write(run.store, *(inputs := run.draw(750))[1:], run._advance({0: 650, 1: 100}, inputs)[0])
    assert max(run.decode([0, 1, 2]), run.prefill({0: 5, 1: 6, 2: 9})) < TOLERANCE


@pytest.mark.gpu
@pytest.mark.parametrize("case", [UNEQUAL, WIDE], ids=str)
def test_folded_values_of_these_sizes(case):
    run = case.run(Sequences, case.codec.with_folded_values(), path="fused", device="cuda")
    assert max(run.prefill({0: 90}), run.decode([0]), run.prefill({0: 5})) < TOLERANCE


@pytest.mark.parametrize("case", UNFUSED, ids=str)
def test_the_gpu_kernels_refuse_other_sizes(case):
    with pytest.raises(OscarError, match="keys of size {} with values of size {}".format(*case.sizes)):
        Format.of(case.codec, torch.bfloat16)
