import pytest

from tests.tiny_models import save_tiny_model


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """These tests look at what the cache holds, so each has its own."""
    monkeypatch.setenv("OSCAR_KV_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("models") / "Tiny-1B", "qwen3")
