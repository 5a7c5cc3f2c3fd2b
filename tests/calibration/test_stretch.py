import numpy
import pytest
import torch

from oscar_kv.attention import Scoring
from oscar_kv.calibration.capture import watch
from oscar_kv.calibration.observed import TransformersModel
from oscar_kv.calibration.refined import VectorStats, key_codec
from oscar_kv.calibration.replay import rounding_errors
from oscar_kv.calibration.rope import Rope
from oscar_kv.calibration.run import _measured_ropes
from oscar_kv.calibration.stretch import Stretch, shift_moments
from tests.tiny_models import FAMILIES, tiny_model


def _normal(*shape, seed):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize(("still", "pairs", "softcap"), [(0, 8, None), (0, 0, 3.0), (16, 8, None)])
def test_a_far_token_counts_as_many_and_lies_as_much_farther(still, pairs, softcap):
    rope, stride, count = Rope(16, 0.3 ** torch.arange(pairs).double()), 7, 90
    queries, keys, values = (
        _normal(4, count, still + 16, seed=0),
        *(_normal(2, count, n, seed=n) for n in (still + 16, 8)),
    )
    sinks = _normal(4, seed=1)
    found = Stretch({3: rope}, stride).attend(3, queries, keys, values, Scoring(0.25, softcap, sinks))
    for token, head in ((0, 0), (68, 1), (69, 2), (89, 3)):
        query, weights = queries[head, token].double().numpy(), []
        for earlier, key in enumerate(keys[head // 2, : token + 1].double().numpy()):
            is_far = earlier >= 4 and token - earlier > 64
            added = (stride - 1) * (token - earlier - 64) * is_far
            first, second = slice(still, still + pairs), slice(still + pairs, still + 2 * pairs)
            turned = (key[first] + 1j * key[second]) * numpy.exp(-1j * added * rope.frequencies.numpy())
            key[first], key[second] = turned.real, turned.imag
            score = 0.25 * query @ key
            weights.append(numpy.exp(softcap * numpy.tanh(score / softcap) if softcap else score) * stride**is_far)
        expected = weights @ values[head // 2, : token + 1].double().numpy() / (sum(weights) + sinks[head].exp().item())
        numpy.testing.assert_allclose(found[token, head], expected, atol=1e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_stride_of_one_is_the_models_own_attention(family):
    model, ids = tiny_model(family), torch.arange(5, 205)
    ropes, outputs = _measured_ropes(TransformersModel(model), ids), []
    for stretch in (None, Stretch(ropes, 1), Stretch(ropes, 20)):
        watch(model, ids, (seen := []).append, stretch=stretch)
        outputs.append(seen[-1].output)
    own, same, longer = outputs
    torch.testing.assert_close(same, own, atol=1e-4, rtol=1e-4)
    assert (longer - own).norm() > 0.01 * own.norm()


def test_the_last_token_reaches_the_models_limit():
    config, ropes = tiny_model(max_position_embeddings=5000).config, {0: Rope(32, torch.zeros(0))}
    assert 64 + (512 - 64) * Stretch.of(config, ropes, 512).stride == pytest.approx(5000)
    assert Stretch.of(config, ropes, 5000) is Stretch.of(config, ropes, 100) is None


def test_a_shift_that_calibration_knows_adds_little_error():
    rope, positions = Rope(64, torch.zeros(0).double()), torch.linspace(0, 1, 512)[:, None]
    spread, direction = torch.logspace(0, -1, 64), _normal(64, seed=0)
    short, stretched, long = (_normal(1, 512, 64, seed=seed) * spread for seed in (1, 2, 3))
    covariance, cost = spread.square().diag()[None].double(), spread.square().flip(0).diag()[None].double()
    shift = shift_moments(*[stretched + positions * direction] * 2, rope)[0]
    errors = []
    for added in (0, shift):
        codec = key_codec(VectorStats(torch.zeros(1, 64), covariance + added, cost), bits=4, group_size=64)
        errors += [(rounding_errors(codec, keys) * spread.flip(0)).square().sum() for keys in (short, long + direction)]
    before, before_shifted, after, after_shifted = errors
    assert before_shifted > 5 * before and after < 1.2 * before and after_shifted < 2 * before
