import pytest
import torch

from oscar_kv.calibration.capture import watch
from oscar_kv.calibration.observed import TransformersModel
from oscar_kv.calibration.rope import Rope, layer_rope
from oscar_kv.calibration.run import _measured_ropes
from tests.tiny_models import FAMILIES, tiny_model

_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 2048}
_LLAMA3 = _YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_CASES = [(family, {}) for family in FAMILIES] + [
    ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 8.0}}),
    ("llama", {"rope_parameters": _LLAMA3}),
    ("qwen3", {"rope_parameters": _YARN}),
    ("glm4", {}),  # partial and interleaved
    ("cohere", {}),  # interleaved
    ("smollm3", {"no_rope_layers": [1, 0]}),
    ("cohere2", {"head_dim": 16, "sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}),
]


@pytest.mark.parametrize(("family", "config"), _CASES)
def test_both_ways_of_knowing_rope_predict_the_models_keys_far_away(family, config):
    model, ids, near, far = tiny_model(family, **config), torch.arange(5, 17), {}, {}
    watch(model, ids, lambda seen: near.update({seen.layer: seen.cached[0]}))
    watch(model, ids, lambda seen: far.update({seen.layer: seen.cached[0]}), offset=3000)
    measured = _measured_ropes(TransformersModel(model), ids)
    assert list(measured) == list(near) != []
    for layer, keys in near.items():
        for rope in (measured[layer], layer_rope(model.config, layer)):
            torch.testing.assert_close(rope.turn(keys, torch.tensor([3000])), far[layer], atol=5e-3, rtol=0)


@pytest.mark.parametrize(("pairs", "interleaved"), [(8, False), (8, True), (3, False), (3, True), (0, False)])
def test_spread_moments_are_the_average_over_positions(pairs, interleaved):
    rope = Rope(16, 0.3 ** torch.arange(pairs).double(), interleaved, context=400)
    vectors = torch.randn(2, 5, 16, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) + 1
    positions = (torch.arange(8000) + 0.5) / 20
    turned = rope.turn(vectors.repeat(1, len(positions), 1), positions.repeat_interleave(5))
    close = {"atol": 1e-4, "rtol": 0}
    torch.testing.assert_close(rope.spread_mean(vectors.mean(1)), turned.mean(1), **close)
    torch.testing.assert_close(
        rope.spread_moment(vectors.mT @ vectors / 5), turned.mT @ turned / turned.shape[1], **close
    )
