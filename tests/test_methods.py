import pytest
import torch

from oscar_kv import OscarError, calibrate, methods
from oscar_kv.attention.cuda.variant import Format
from oscar_kv.calibration.baselines import baseline_profile
from tests.tiny_models import tiny_model, tiny_tokenizer


@pytest.mark.parametrize("method", methods.ALL.values(), ids=methods.ALL)
def test_the_registry_says_what_profiles_and_kernels_do(method):
    model = tiny_model()
    if method.name in methods.CALIBRATED:
        profile = calibrate(model, tiny_tokenizer(), method=method.name, tokens=512)
    else:
        profile = baseline_profile(method.name, model.config)
    assert (profile.method, {codec.rounding for *_, codec in profile.codecs()}) == (method.name, {method.rounding})
    if method.fused:
        assert Format.of(profile.layers[0], torch.bfloat16).rounding == method.rounding
    else:
        with pytest.raises(OscarError, match="kernels have no"):
            Format.of(profile.layers[0], torch.bfloat16)


def test_users_may_capitalize_and_files_may_name_a_later_method():
    assert methods.method_named("Paper") is methods.PAPER
    assert methods.traits("later").windows and methods.traits("later").upgrade is None
    with pytest.raises(OscarError, match=r"no method 'later'\. Use one of: refined, paper, fp8"):
        methods.method_named("later")
