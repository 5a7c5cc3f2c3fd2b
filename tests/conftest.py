import collections
import os

import pytest
import torch

_NO_GPU = "needs an NVIDIA GPU"


def pytest_collection_modifyitems(items):
    _long_files_first(items)
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason=_NO_GPU))


def _long_files_first(items):
    """Workers take whole files, in this order, so a long one that came last would leave the others idle.

    One file calibrates the real model while the servers run. The other files that need it would only wait for that.
    """
    real, sglang, vllm = (
        list(dict.fromkeys(item.path for item in items if item.get_closest_marker(name) and "gpu" not in item.keywords))
        for name in ("model", "sglang", "vllm")
    )
    order = [*real[:1], *(path for path in (*vllm, *sglang) if path not in real), *real[1:]]
    sizes = collections.Counter(item.path for item in items)
    items.sort(key=lambda item: (order.index(item.path) if item.path in order else len(order), -sizes[item.path]))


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


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    """For a test that looks at what the cache folder holds."""
    monkeypatch.setenv("OSCAR_KV_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"
