import os
import signal
import subprocess
import sys

import pytest

from oscar_kv import OscarError
from oscar_kv.files import atomic_path, write_atomically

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


def test_an_interrupted_write_keeps_the_old_file(tmp_path):
    write_atomically(tmp_path / "file", "old")
    with pytest.raises(KeyboardInterrupt), atomic_path(tmp_path / "file") as temporary:
        temporary.write_text("half")
        raise KeyboardInterrupt
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("file", "old")]


def test_a_link_is_written_through(tmp_path):
    (tmp_path / "link").symlink_to("file")
    write_atomically(tmp_path / "link", "new")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "file").read_text() == "new"


def test_only_ordinary_files_are_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path, tmp_path / "pipe"):
        with pytest.raises(OscarError, match="ordinary file"):
            write_atomically(path, "new")
    assert (tmp_path / "pipe").is_fifo()
