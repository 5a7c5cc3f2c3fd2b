"""The codec against the published formulas, computed one vector at a time in float64."""

import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from oscar_kv import OscarError
from oscar_kv.codec import Codec, fit_group_size, join_heads, packing, rotation
from oscar_kv.codec.rounding import LLOYD_LEVELS, QUANTIZERS, Quantizer, register
from oscar_kv.codec.synthetic import random_codec

quick = settings(max_examples=40, deadline=None, derandomize=True, database=None)
KINDS = [("feedback", 2), ("feedback", 4), ("minmax", 2), ("minmax", 4), ("absmax", 2), ("lloyd", 3)]


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def round_vector(x, codec, head, feedback):
    bits, step = (each[head] if isinstance(each, tuple) else each for each in (codec.bits, codec.step))
    size, top = len(x), 2**bits - 1
    groups = x.reshape(-1, codec.group_size)
    rms = np.sqrt((groups**2).mean(1)).repeat(codec.group_size)
    if codec.rounding == "minmax":
        limit = np.sort(np.abs(x))[min(int(codec.clip * size), size - 1)]
        groups = groups.clip(-limit, limit)
        low = groups.min(1, keepdims=True)
        scale = (groups.max(1, keepdims=True) - low) / top
        return (scale * np.round((groups - low) / scale) + low).ravel()
    if codec.rounding == "lloyd":
        levels = np.outer(rms, LLOYD_LEVELS)
        return levels[range(size), np.abs(levels - x[:, None]).argmin(1)]
    grid = np.arange(top + 1) - top / 2
    if feedback is None:
        steps = np.abs(groups).max(1).repeat(codec.group_size) / grid[-1]
    else:
        steps = torch.tensor(step * rms).bfloat16().double().numpy()
    y, chosen = x.copy(), np.empty(size)
    for i in range(size):
        chosen[i] = steps[i] * grid[np.abs(steps[i] * grid - y[i]).argmin()]
        if feedback is not None:
            y[i + 1 :] -= feedback[i, i + 1 :] * (y[i] - chosen[i])
    return chosen


@pytest.mark.parametrize(("rounding", "bits"), [*KINDS, ("feedback", (1, 4)), ("feedback", (2, 1))])
@pytest.mark.parametrize(("size", "group_size"), [(64, 32), (128, 128), (128, 64), (80, 128), (256, 128)])
def test_matches_float64(rounding, bits, size, group_size):
    if isinstance(bits, tuple) and size == 80:
        bits = (4, 2)  # 80 single bits are no whole words
    codec, vectors = random_codec(size, 2, rounding, bits=bits, group_size=group_size), normal(2, 6, size, seed=1)
    packed, scales = codec.encode(vectors)
    assert packed.nbytes == vectors.numel() * np.max(bits) // 8
    assert vectors.numel() * np.mean(bits) / 8 + scales.nbytes == 12 * codec.vector_bytes
    got = codec.decode(packed, scales).double().numpy()
    for head in range(2):
        own = {name: tensor[head % len(tensor)].double().numpy() for name, tensor in codec.tensors().items()}
        for vector, result in zip(vectors[head].double().numpy(), got[head], strict=True):
            mean = own.get("mean", 0)
            want = (
                round_vector((vector - mean) @ own["forward"], codec, head, own.get("feedback")) @ own["backward"]
                + mean
            )
            assert np.linalg.norm(result - want) < 2**-8 * np.linalg.norm(want - mean)  # the scales' own rounding


@quick
@given(st.sampled_from([1, 2, 3, 4]), st.integers(1, 16), st.integers(0, 99))
def test_packing_loses_nothing(bits, sixteens, seed):
    codes = torch.randint(2**bits, (3, 16 * sixteens), generator=torch.Generator().manual_seed(seed)).byte()
    assert torch.equal(packing.unpack(packing.pack(codes, bits), bits), codes)


def test_the_byte_layout():
    assert packing.pack(torch.tensor([1, 0, 2, 0, 3, 0, 0, 1]).byte(), 2).tolist() == [0b00_11_10_01, 0b01_00_00_00]


@quick
@given(st.sampled_from(KINDS), st.integers(-40, 90))
def test_any_magnitude_rounds_alike(kind, exponent):
    codec = dataclasses.replace(random_codec(64, 1, kind[0], bits=kind[1], group_size=32), mean=None)
    vectors = torch.cat([normal(1, 3, 64), torch.zeros(1, 1, 64), torch.ones(1, 1, 64)], 1)
    scaled = codec.decode(*codec.encode(vectors * 2.0**exponent)) * 2.0**-exponent
    torch.testing.assert_close(scaled, codec.decode(*codec.encode(vectors)))
    assert scaled[0, 3].abs().max() < 1e-12


def test_a_group_of_zeros_among_others_stays_finite():
    codec, vectors = (
        dataclasses.replace(random_codec(128, 1, group_size=32).folded(), mean=None),
        normal(1, 50, 128) * 1e9,
    )
    vectors[..., 32:64] = 0
    assert (codec.decode(*codec.encode(vectors)) - vectors).norm() < 0.6 * vectors.norm()


def test_folding_and_sharding_change_no_code():
    codec, vectors = random_codec(64, 4, bits=(2, 2, 1, 4)), normal(4, 5, 64)
    packed = codec.encode(vectors)[0]
    assert torch.equal(codec.folded().encode(vectors @ codec.forward)[0], packed)
    assert torch.equal(codec.for_heads(2, 2).encode(vectors[2:])[0], packed[2:])


def test_joined_heads_round_as_their_own_codecs_do():
    choices, vectors = [random_codec(64, 3, bits=bits, seed=bits) for bits in (4, 1, 2)], normal(3, 5, 64)
    joined = join_heads(choices)
    assert (joined.bits, joined.vector_bytes) == ((4, 1, 2), pytest.approx(64 * 7 / 3 / 8 + 2))
    for head, codec in enumerate(choices):
        assert torch.equal(joined.decode(*joined.encode(vectors))[head], codec.decode(*codec.encode(vectors))[head])


def test_fp8_keeps_three_bits_of_mantissa_and_saturates():
    codec, vectors = Codec(16, 8, 16, "fp8"), torch.tensor([1.0, 1.06, 1.07, -3.3, 1e4, 2**-9, 2**-11, 0] * 2)
    assert codec.vector_bytes == 16
    assert codec.decode(*codec.encode(vectors[None, None]))[0, 0, :8].tolist() == [1, 1, 1.125, -3.25, 448, 2**-9, 0, 0]


@pytest.mark.parametrize("size", [16, 64, 80, 96, 128, 256])
def test_rotations_are_orthogonal(size):
    samples = normal(4 * size, size).double() * torch.logspace(0, 2, size)
    covariance = samples.T @ samples
    matrix, eigenvalues = rotation.paper_rotation(covariance)
    torch.testing.assert_close(matrix.T @ matrix, torch.eye(size).double())
    if size.bit_count() == 1:  # every rotated channel then carries the same share
        torch.testing.assert_close((matrix.T @ covariance @ matrix).diag(), eigenvalues.mean().expand(size))


def test_the_papers_permutation():
    sylvester = np.kron(np.kron([[1, 1], [1, -1]], [[1, 1], [1, -1]]), [[1, 1], [1, -1]]) / 8**0.5
    mixing = rotation.paper_mixing(torch.arange(8.0)).numpy()
    np.testing.assert_allclose(mixing[:, [0, 4, 2, 6, 1, 5, 3, 7]], sylvester[:, ::-1])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"head_dim": 72}, "Head size 72"),
        ({"bits": 3}, "no 3-bit"),
        ({"bits": (2, 4)}, "do not match the matrices' heads"),
        ({"group_size": 16}, "Groups of 16"),
        ({"clip": 0.0}, "clip ratio"),
        ({"step": float("nan")}, "rounding step"),
        ({"rounding": "feedback"}, "matrices do not match"),
        ({"mean": torch.zeros(1, 32)}, "mean tensor"),
    ],
)
def test_bad_settings_are_named(change, cause):
    with pytest.raises(OscarError, match=cause):
        Codec(**{"head_dim": 64, "bits": 2, "group_size": 64, "rounding": "minmax"} | change)


def test_group_size_in_effect():
    assert [fit_group_size(128, size) for size in (64, 96, 128, 256)] == [64, 96, 128, 128]
    with pytest.raises(OscarError, match="32, 64 or 128"):
        fit_group_size(48, 128)


def test_a_new_rounding_is_one_class(monkeypatch):
    monkeypatch.setitem(QUANTIZERS, "sign", None)  # so that it is removed afterwards

    @register("sign")
    class Sign(Quantizer):
        widths = (1,)

        def quantize(self, values, codec):
            return values > 0, 2 * values.abs().mean(-1, keepdim=True)

    codec, vectors = Codec(32, 1, 32, "sign"), normal(2, 5, 32).sign() * 3
    assert codec.vector_bytes == 4 + 2 and torch.equal(codec.decode(*codec.encode(vectors)), vectors)
