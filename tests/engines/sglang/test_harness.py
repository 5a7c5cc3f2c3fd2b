"""The tests' own tools: they do not depend on the load, and they say what they left out."""

import os
import subprocess
import sys
import time

import pytest

from tests.engines.sglang import patience
from tests.engines.sglang.servers import ROOT


@pytest.mark.parametrize(("pace", "patient"), [(0.001, True), (0, False), (1, False)])
def test_a_starved_process_is_waited_for_but_not_a_stalled_or_spinning_one(monkeypatch, pace, patient):
    """`pace` is its share of a core, over three hours of a made-up clock."""
    minutes = []
    monkeypatch.setattr(time, "monotonic", lambda: 60 * len(minutes))
    monkeypatch.setattr(patience, "cpu_seconds", lambda _: 60 * len(minutes) * pace)
    assert patience.wait_for(lambda: minutes.append(1) or len(minutes) == 180, 0) == patient


def test_a_run_without_bubblewrap_names_what_it_skipped(tmp_path):
    test = "tests/evaluation/tasks/test_sandbox.py"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"{test}::test_there_is_no_network"]
    variables = os.environ | {"PATH": str(tmp_path), "CI": "false"}
    printed = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True).stdout
    assert "apt-get install bubblewrap" in printed and f"{test}: test_there_is_no_network" in printed


def _program(path, script):
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return str(path)


def test_pairs_skip_where_mooncake_cannot_load(tmp_path):
    python = _program(tmp_path / "python", "echo 'ImportError: libibverbs.so.1' >&2; exit 1")
    test = "tests/engines/sglang/test_pairs.py::test_a_pair_answers_as_oscar_cache_even_through_retractions"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", test]
    variables = os.environ | {"OSCAR_KV_SGLANG_PYTHON": python, "CI": "false"}
    ended = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert ended.returncode == 0 and "Mooncake cannot load (ImportError: libibverbs.so.1)" in ended.stdout


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_missing_system_packages_are_unpacked_and_not_installed(tmp_path):
    """The stand-in for apt lacks every package but libcurl4, which it would upgrade, and refuses to install."""
    apt = """case "$*" in
        *" update") ;;
        *" install --simulate "*) for name; do case $name in
            libcurl4) echo "Inst $name [1] (2)" ;; lib* | bubblewrap) echo "Inst $name (2)" ;; esac; done ;;
        *" download "*) for name; do :; done; touch "$name"_2.deb ;;
        *) exit 1 ;;
    esac"""
    _program(tmp_path / "apt-get", apt)
    _program(tmp_path / "dpkg", '[ "$1" = -x ] && cp "$2" "$3"')
    variables = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    subprocess.run([ROOT / "scripts/system-packages.sh", tmp_path / "system"], env=variables, check=True)
    unpacked = {path.name.removesuffix("_2.deb") for path in (tmp_path / "system").glob("*.deb")}
    assert {"bubblewrap", "libibverbs1"} <= unpacked and "libcurl4" not in unpacked
