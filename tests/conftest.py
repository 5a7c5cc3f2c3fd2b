import collections
import os

import pytest
import torch

_NO_GPU = "needs an NVIDIA GPU"


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason=_NO_GPU))


def pytest_terminal_summary(terminalreporter):
    """Say which tests were skipped. Each reason says how to get them."""
    reasons = collections.defaultdict(list)
    for report in terminalreporter.stats.get("skipped", []):
        reasons[report.longrepr[2].removeprefix("Skipped: ")].append(report.nodeid.split("[")[0].partition("::"))
    for reason, tests in sorted(reasons.items()):
        terminalreporter.write_line(f"Skipped {len(tests)}: {reason}", yellow=True)
        for file in sorted({file for file, _, _ in tests} if reason != _NO_GPU else ()):
            names = sorted({name or "all" for own, _, name in tests if own == file})
            terminalreporter.write_line(f"  {file}: {', '.join(names)}")


@pytest.fixture(autouse=True, scope="session")
def _own_cache_folder(tmp_path_factory):
    """Keep the user's cached profiles out of the tests. OSCAR_KV_TEST_CACHE names a folder that outlives a run."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OSCAR_KV_CACHE", os.environ.get("OSCAR_KV_TEST_CACHE") or str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    from tests.tiny_models import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("models") / "Tiny-1B", "qwen3")
