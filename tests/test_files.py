import os
import signal
import subprocess
import sys

import pytest

from oscar_kv import OscarError
from oscar_kv.cache.file import CACHE_FILE
from oscar_kv.files import atomic_path, require_writable, write_atomically
from oscar_kv.profile.file import PROFILE_FILE
from oscar_kv.profile.original import read_original_folder, write_original
from tests.profile.helpers import write_pair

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
        assert set(tmp_path.iterdir()) == {live.parent, target}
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


@pytest.fixture
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.mark.parametrize(("settings", "mode"), [({}, 0o600), ({"shared": True}, 0o644)])
def test_a_new_file_is_private_unless_shared_and_an_old_one_keeps_its_mode(tmp_path, usual_umask, settings, mode):
    with atomic_path(file := tmp_path / "file", **settings) as temporary:
        assert temporary.parent.stat().st_mode & 0o077 == 0
        temporary.chmod(0o604)  # as a library might
    assert file.stat().st_mode & 0o777 == mode
    for chosen in (0o600, 0o640):
        file.chmod(chosen)
        write_atomically(file, "again", **settings)
        assert file.stat().st_mode & 0o777 == chosen


def test_saved_caches_are_private_and_profiles_are_shared(tmp_path, usual_umask):
    for kind, mode in ((CACHE_FILE, 0o600), (PROFILE_FILE, 0o644)):
        kind.write(file := tmp_path / kind.name, {"version": 1}, {})
        assert file.stat().st_mode & 0o777 == mode


def test_nothing_that_looks_like_weights_is_written_into_a_models_folder(tmp_path):
    profile, file = read_original_folder(write_pair(tmp_path / "rotations")), tmp_path / "ours.safetensors"
    (config := tmp_path / "config.json").write_text('{"model_type": "llama"}')
    for write in (
        lambda: profile.save(file),
        lambda: CACHE_FILE.write(file, {}, {}),
        lambda: write_original(profile, tmp_path),
        lambda: require_writable(file, inputs=[]),
    ):
        with pytest.raises(OscarError, match="taken for weights"):
            write()
    assert {path.name for path in tmp_path.iterdir()} == {"rotations", "config.json"}
    profile.save(tmp_path / "profiles" / file.name)
    write_atomically(tmp_path / "report.html", "")
    config.write_text('{"port": 80}')
    profile.save(file)
