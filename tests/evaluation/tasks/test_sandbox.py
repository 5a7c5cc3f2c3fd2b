"""Every file and listener that a program here reaches for is one that the test made."""

import dataclasses
import socket

import pytest

from oscar_eval.tasks.sandbox import Limits, Outcome, Sandbox
from oscar_kv.errors import OscarError

TIGHT = Limits(cpu_seconds=1, memory_bytes=2**29, output_bytes=2**20)


@pytest.mark.parametrize(
    ("source", "output"),
    [
        ("print(int(input()) + 1)", "42\n"),
        ("print(open(0).read(), open('/dev/stdin').read())", "41 41\n"),
        ("if __name__ == '__main__':\n    print('é')\n    exit()\nprint('late')", "é\n"),
        ("import numpy\nprint(numpy.arange(4).sum())", "6\n"),
        ("import threading\nthreading.stack_size(2**27)\nthreading.Thread(target=print, args='t').start()", "t\n"),
        ("with open('note', 'w') as file: file.write('kept')\nprint(open('note').read())", "kept\n"),
    ],
)
def test_ordinary_programs_run(sandbox, source, output):
    assert sandbox.run(source, "41") == Outcome(None, output)


def test_runs_repeat_and_share_nothing(sandbox):
    source = "import os\nprint(hash('a'), os.path.exists('note'))\nopen('note', 'w')"
    assert sandbox.run(source) == sandbox.run(source)


@pytest.mark.parametrize(
    ("source", "error"),
    [
        ("while True: pass", "time limit"),
        ("x = bytearray(2**30)", "memory limit"),
        ("while True: print('x' * 1000)", "output limit"),
        ("import sys\nwhile True: print('x' * 1000, file=sys.stderr)", "output limit"),
        ("for n in range(8):\n    with open(str(n), 'wb') as file: file.write(bytes(2**19))", "No space left"),
        ("import os\nos.fork()", "PermissionError"),
        ("def (", "SyntaxError"),
    ],
)
def test_limits(sandbox, source, error):
    assert error in dataclasses.replace(sandbox, limits=TIGHT).run(source).error


def test_a_program_that_waits_is_ended(sandbox):
    impatient = dataclasses.replace(sandbox, limits=Limits(wall_seconds=3))
    assert impatient.run("import time\ntime.sleep(1000)").error == "time limit"


def test_files_and_variables_outside_are_out_of_reach(sandbox, tmp_path, monkeypatch):
    monkeypatch.setenv("MADE_UP_TOKEN", "made up")
    (kept := tmp_path / "kept").write_text("mine")
    read = f"print(open({str(kept)!r}).read())"
    assert Sandbox(None).run(read).output == "mine\n"
    assert "FileNotFoundError" in sandbox.run(read).error
    sandbox.run(f"import os\nos.makedirs({str(tmp_path)!r}, exist_ok=True)\nopen({str(kept)!r}, 'w').write('theirs')")
    assert kept.read_text() == "mine"
    assert sandbox.run("import os\nprint(os.environ.get('MADE_UP_TOKEN'))").output == "None\n"


def test_a_visible_folder_is_read_only(sandbox, tmp_path, monkeypatch):
    monkeypatch.setattr("oscar_eval.tasks.sandbox._PACKAGES", [str(tmp_path)])
    (tmp_path / "made_up.py").write_text("value = 7")
    assert sandbox.run("import made_up\nprint(made_up.value)").output == "7\n"
    assert "Read-only" in sandbox.run("import made_up\nopen(made_up.__file__, 'w')").error


def test_an_old_bubblewrap_allows_no_writes_at_all(sandbox):
    old = dataclasses.replace(sandbox, has_scratch=False)
    assert old.run("print(1)").output == "1\n"
    assert "Read-only" in old.run("open('note', 'w')").error


def test_there_is_no_network(sandbox):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        source = f"import socket\nsocket.socket().connect({listener.getsockname()!r})"
        assert "ConnectionRefusedError" in sandbox.run(source).error
        assert Sandbox(None).run(source).error is None


@pytest.mark.parametrize(("script", "cause"), [(None, "not installed"), ("echo no namespaces >&2", "no namespaces")])
def test_without_a_sandbox_code_runs_only_if_allowed(tmp_path, monkeypatch, script, cause):
    monkeypatch.setenv("PATH", str(tmp_path))
    if script:
        (tmp_path / "bwrap").write_text(f"#!/bin/sh\n{script}\nexit 1\n")
        (tmp_path / "bwrap").chmod(0o755)
    with pytest.raises(OscarError, match=f"{cause}.*--allow-unsandboxed"):
        Sandbox.find()
    unsandboxed = dataclasses.replace(Sandbox.find(allow_unsandboxed=True), limits=TIGHT)
    assert unsandboxed.run("print(1)").output == "1\n"
    assert unsandboxed.run("x = bytearray(2**30)").error == "memory limit"


def test_the_flag_does_not_turn_off_a_working_sandbox(sandbox):
    assert Sandbox.find(allow_unsandboxed=True) == sandbox
