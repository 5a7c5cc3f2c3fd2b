import functools
import os
import shutil

import pytest

from oscar_kv.attention.cuda import gpu
from tests.attention.emulator import EmulatedGpu
from tests.attention.reference import Sequences


@pytest.fixture
def emulated(monkeypatch):
    if not shutil.which("g++") and not os.environ.get("CI"):
        pytest.skip("the kernel emulator needs g++")
    card = EmulatedGpu()
    monkeypatch.setattr(gpu, "gpu_of", lambda device: card)
    return card


@pytest.fixture(params=["torch", "cpu", "emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def sequences(request):
    """Builds `Sequences` on each path in turn."""
    if request.param == "emulated":
        request.getfixturevalue("emulated")
    path = {"torch": "torch", "cpu": "auto"}.get(request.param, "fused")
    return functools.partial(Sequences, path=path, device="cuda" if request.param == "gpu" else "cpu")
