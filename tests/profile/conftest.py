import pytest


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """These tests look at what the cache holds, so each has its own."""
    monkeypatch.setenv("OSCAR_KV_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"
