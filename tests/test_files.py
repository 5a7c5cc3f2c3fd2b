import signal
import subprocess
import sys

import pytest

from oscar_kv import OscarError, models
from oscar_kv.files import atomic_path, write_atomically
from tests.profile.helpers import run

KILLED = """
import os, signal, sys
from oscar_kv.files import atomic_path
with atomic_path(sys.argv[1]) as temporary:
    temporary.write_text("half")
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_the_next_write_removes_a_killed_writers_file_and_spares_a_live_ones(tmp_path):
    target = tmp_path / "a[1].bin"
    with atomic_path(target) as live:
        live.write_text("last")
        assert subprocess.run([sys.executable, "-c", KILLED, target]).returncode == -signal.SIGKILL
        assert len(list(tmp_path.iterdir())) == 2
        write_atomically(target, "first")
        assert set(tmp_path.iterdir()) == {live, target}
    assert (list(tmp_path.iterdir()), target.read_text()) == ([target], "last")


def test_an_unwritable_cache_is_found_before_the_weights_load(model_folder, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("OSCAR_KV_CACHE", str(tmp_path / "file"))
    monkeypatch.setattr(models, "load_model", None)
    with pytest.raises(OscarError, match="Set OSCAR_KV_CACHE"):
        run(f"calibrate {model_folder}")
