"""Waiting for a process by its own CPU time, so that a busy machine fails no test."""

import contextlib
import subprocess
import time

import psutil

WORK_SECONDS = 1200  # of CPU time
IDLE_SECONDS = 300  # without any; a process that can run gets some under every load


def cpu_seconds(pid):
    """Of a process and all that it started."""
    total = 0.0
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in (root := psutil.Process(pid), *root.children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                total += sum(process.cpu_times()[:4])
    return total


def wait_for(done, pid):
    """Whether `done`, which should itself wait a moment, comes true before the process spins or stalls."""
    used, since = 0.0, time.monotonic()
    while not done():
        if abs((now := cpu_seconds(pid)) - used) > 0.1:
            used, since = now, time.monotonic()
        if used > WORK_SECONDS or time.monotonic() - since > IDLE_SECONDS:
            return False
    return True


def run(command, **options):
    """As `subprocess.run`, with the output as text."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options) as process:

        def ended():
            with contextlib.suppress(subprocess.TimeoutExpired):
                return process.communicate(timeout=1)

        try:
            output = wait_for(ended, process.pid) and process.communicate()
        finally:
            process.kill()
    assert output, f"It hung: {command}"
    return subprocess.CompletedProcess(command, process.returncode, *output)
