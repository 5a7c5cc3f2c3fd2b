import pytest
import torch

from oscar_kv.calibration import refined
from oscar_kv.calibration.mixing import shaping
from oscar_kv.calibration.refined import VectorStats, key_codec, value_codec
from oscar_kv.calibration.replay import rounding_errors
from oscar_kv.codec.error import relative_error


def _gaussian(size, spread, seed=0):
    """A source whose variances and costs both span `spread`, and vectors drawn from it."""
    generator = torch.Generator().manual_seed(seed)
    basis = torch.linalg.qr(torch.randn(2, size, size, dtype=torch.float64, generator=generator)).Q
    root = basis * spread ** torch.linspace(-0.25, 0.25, size).double()
    mean = 3 * torch.randn(2, size, dtype=torch.float64, generator=generator)
    vectors = torch.randn(2, 2000, size, dtype=torch.float64, generator=generator) @ root.mT + mean[:, None]
    return VectorStats(mean, root @ root.mT, root @ root.mT), vectors.float()


def _distortion(codec, source, vectors):
    errors = rounding_errors(codec, vectors).double()
    return float((errors @ source.cost * errors).mean())


@pytest.mark.parametrize("size", [16, 64, 80, 96, 256])
def test_the_mixing_is_orthogonal_dense_and_evens_out_the_noise(size):
    noise = torch.logspace(0, -3, size, dtype=torch.float64)[None]
    mixing, spread = shaping(noise[:, None])
    torch.testing.assert_close(mixing @ mixing.mT, torch.eye(size).double()[None])
    assert mixing.abs().max() < (0.7 if size == 16 else 0.45)
    factor = spread + torch.eye(size)
    shaped = mixing @ (factor.mT @ factor) @ mixing.mT * noise.log().mean().exp()
    tolerance = 1e-9 if size.bit_count() == 1 else 0.15
    torch.testing.assert_close(shaped.diagonal(0, 1, 2), noise, rtol=tolerance, atol=0)


@pytest.mark.parametrize(("bits", "step"), [(1, 1.6), (2, 1.0), (2, 1.4), (4, 0.34)])
def test_the_model_of_rounding_matches_rounding(bits, step):
    exact, top = torch.special.ndtri((torch.arange(100_000).double() + 0.5) / 100_000), 2**bits - 1
    rounded = ((exact / step + top / 2).round().clamp(0, top) - top / 2) * step
    gain, noise = refined._rounding_channel(torch.tensor([[step]]).double(), bits)
    assert float(gain) == pytest.approx(float((rounded * exact).mean()), rel=1e-3)
    assert float(noise) == pytest.approx(float((rounded / gain - exact).square().mean()), rel=1e-2)


@pytest.mark.parametrize(("size", "group"), [(64, 64), (80, 80), (128, 32), (128, 128), (256, 128)])
@pytest.mark.parametrize(("bits", "most"), [(2, 0.21), (4, 0.016)])
def test_keys_come_near_the_bound_of_scalar_rounding(size, group, bits, most):
    """The geometric mean of λ is 1, so the bound is 0.118 or 0.0115. A plain rotation has 14 times that.

    Keeping the scores' spread, in place of the least error, costs about a fifth at 2 bits. Damping costs more.
    """
    source, vectors = _gaussian(size, 100.0)
    codec = key_codec(source, bits=bits, group_size=group)
    assert _distortion(codec, source, vectors) < most
    assert max(torch.linalg.cond(matrix).max() for matrix in (codec.forward, codec.backward)) < 300


@pytest.mark.parametrize(("bits", "most"), [(2, 0.17), (4, 0.016)])
def test_values_have_an_inverse_pair(bits, most):
    source, vectors = _gaussian(64, 6.0)
    codec = value_codec(source, bits=bits, group_size=64)
    torch.testing.assert_close(codec.forward @ codec.backward, torch.eye(64).expand(2, -1, -1), atol=1e-4, rtol=0)
    assert _distortion(codec, source, vectors) < most


@pytest.mark.parametrize(("bits", "most"), [(1, 0.1), (2, 0.05), (4, 0.01)])
def test_values_are_hardly_shrunk_so_their_errors_average_out(bits, most):
    """The steps of least error would shrink them by 0.36, 0.12 and 0.012."""
    source, vectors = _gaussian(64, 6.0)
    centred = vectors - source.mean[:, None]
    errors = rounding_errors(value_codec(source, bits=bits, group_size=64), vectors)
    assert abs(float((errors * centred).sum() / centred.square().sum())) < most


@pytest.mark.parametrize("design", [key_codec, value_codec])
@pytest.mark.parametrize("variances", [[0.0] * 32, [1.0] + [0.0] * 31, [1e12] * 2 + [1.0] * 30, [1e-12] * 32])
def test_degenerate_moments_give_matrices_that_fit_float16(design, variances):
    matrix = torch.tensor(variances).double().diag()[None]
    codec = design(VectorStats(torch.zeros(1, 32).double(), matrix, matrix), bits=2, group_size=32)
    assert all(tensor.abs().max() < 1000 for tensor in codec.tensors().values())
    assert torch.linalg.cond(codec.forward).max() < 500


def test_drift_rises_with_the_codec_of_other_vectors():
    (source, vectors), (other, _) = _gaussian(64, 30.0), _gaussian(64, 30.0, seed=1)
    for design in (key_codec, value_codec):
        right, wrong = (design(fitted, bits=2, group_size=64) for fitted in (source, other))
        first, second, mismatched = (
            float(relative_error(part, part + rounding_errors(codec, part)))
            for codec, part in ((right, vectors[:, :1000]), (right, vectors[:, 1000:]), (wrong, vectors))
        )
        assert second == pytest.approx(first, rel=0.05)
        assert mismatched > 2 * first
