"""Shapes that only the PyTorch and CPU stores take, against the float64 reference."""

import pytest
import torch

from oscar_kv import OscarError
from oscar_kv.attention import Windows
from oscar_kv.attention.cuda.variant import Format
from oscar_kv.codec import LayerCodec
from oscar_kv.codec.synthetic import random_codec
from tests.attention.reference import Sequences

# KV heads, the keys' and the values' size, rounding, bits, group size, whether the values are a latent
CASES = [
    (2, (192, 128), "feedback", ((1, 4), (2, 1)), 128, False),
    (2, (48, 64), "minmax", (2, 4), 32, False),
    (2, (512, 512), "feedback", ((4, 1), (1, 2)), 128, False),
    (1, (512, 512), "minmax", (2, 2), 32, False),
    (1, (64, 512), "feedback", (4, 2), 128, True),
    (2, (32, 96), "minmax", (2, 2), 128, True),
]


def _codec(heads, sizes, rounding, bits, group_size):
    sides = enumerate(zip(sizes, bits, strict=True))
    return LayerCodec(
        *(
            random_codec(size, heads, rounding, bits=own, group_size=group_size, seed=seed)
            for seed, (size, own) in sides
        )
    )


@pytest.mark.parametrize("path", ["torch", "auto"])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_every_operation(path, case):
    *shape, latent = case
    codec, settings = _codec(*shape), {"windows": Windows(5, 20, spare=2), "dtype": torch.float32, "capacity": 256}
    run = Sequences(codec, path=path, device="cpu", heads=shape[0], sinks=True, latent=latent, **settings)
    errors = [run.prefill({2: 140, 0: 3, 1: 24}), run.decode([0, 2, 1]), run.prefill({1: 9, 2: 17})]
    errors += [run.decode([2, 0], count=3), run.stepwise({2: 30})]
    assert max(errors) < 1e-4
    for side, exact, stored in zip((codec.key, codec.value), run.seen[2], run.stored(2), strict=True):
        exact, stored = exact[..., : side.head_dim], stored[..., : side.head_dim]
        assert (stored - exact).norm() / (side.decode(*side.encode(exact)) - exact).norm() == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_gpu_kernels_refuse_them(case):
    with pytest.raises(OscarError, match=f"of one size up to 256, not {case[1][0]} and {case[1][1]}"):
        Format.of(_codec(*case[:-1]), torch.bfloat16)
