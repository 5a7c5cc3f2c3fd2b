import pytest

from tests.tiny_models import random_profile, tiny_model


@pytest.fixture
def model():
    return tiny_model()


@pytest.fixture
def profile(model):
    return random_profile(model)
