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
