from types import SimpleNamespace

import pytest

from oscar_kv.models import load_model
from tests.engines.sglang.servers import folded
from tests.tiny_models import random_profile, save_tiny_model


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A model with biases, and a profile whose heads differ in width."""
    folder = tmp_path_factory.mktemp("tiny")
    name = save_tiny_model(folder / "model", "qwen2")
    model, _ = load_model(name, dtype="float32", device="cpu")
    (profile := random_profile(model, bits=(1, 4))).save(folder / "profile")
    random_profile(model, bits=(1, 4), seed=1).save(folder / "other")  # of the same sizes
    return SimpleNamespace(
        name=name, model=folded(model, profile), profile=profile, path=folder / "profile", folder=folder
    )
