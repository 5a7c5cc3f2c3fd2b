"""Runs a file's tests one by one in a single pytest process of vLLM's interpreter, so that they share its start-up.

`Relay` is the outer end. The inner pytest loads this module as a plugin.
"""

import json
import multiprocessing
import os
import subprocess
from multiprocessing.connection import Connection

import pytest
from _pytest.runner import runtestprotocol

from tests.engines.sglang import patience
from tests.engines.vllm.servers import ROOT, environment, vllm_python

_SOCKET = "OSCAR_KV_TEST_RELAY"
INSIDE = _SOCKET in os.environ


class Relay:
    def __init__(self, path, log):
        self._path, self._log, self._process = path, log, None

    def run(self, name):
        if self._process is None:
            self._start()
        self._connection.send_bytes(name.encode())
        try:
            if not patience.wait_for(lambda: self._connection.poll(1), self._process.pid):
                raise EOFError
            failure = json.loads(self._connection.recv_bytes())
        except (EOFError, ConnectionError):
            self.stop()  # the next test starts another
            failure = f"vLLM's process hung or died:\n{self._log.read_text(errors='replace')[-5000:]}"
        if failure:
            pytest.fail(failure, pytrace=False)

    def stop(self):
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            self._connection.close()
            self._process = None

    def _start(self):
        command = [vllm_python(), "-m", "pytest", "-p", __name__, "-p", "no:cacheprovider", "-W", "ignore"]
        command += ["--tb=short", "--basetemp", self._log.parent / "inside", self._path]
        self._connection, theirs = multiprocessing.Pipe()
        variables = environment(VLLM_ENABLE_V1_MULTIPROCESSING=0, **{_SOCKET: theirs.fileno()})
        with theirs, self._log.open("wb") as log:
            self._process = subprocess.Popen(
                command, cwd=ROOT, env=variables, stdout=log, stderr=log, pass_fds=[theirs.fileno()]
            )


def pytest_runtestloop(session):
    """Answer each test's name with the text of its failure, if any. A test that did not run has failed."""
    connection, items = Connection(int(os.environ[_SOCKET])), {item.name: item for item in session.items}
    while items:
        reports = runtestprotocol(items[connection.recv_bytes().decode()], log=False)
        connection.send_bytes(json.dumps("\n".join(one.longreprtext for one in reports if not one.passed)).encode())
    return True
