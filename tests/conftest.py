import os

import pytest
import torch


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


@pytest.fixture(autouse=True, scope="session")
def _own_cache_folder(tmp_path_factory):
    """Keep the user's cached profiles out of the tests. OSCAR_KV_TEST_CACHE names a folder that outlives a run."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OSCAR_KV_CACHE", os.environ.get("OSCAR_KV_TEST_CACHE") or str(tmp_path_factory.mktemp("cache")))
        yield
