"""Starts a server on loopback for `eval`, `replay` or `bench`, waits until it is ready, and always stops it."""

import contextlib
import http.client
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from oscar_kv.errors import OscarError
from oscar_kv.printing import printable
from oscar_kv.serving.cards import VLLM_VARIABLES

_HOST = "127.0.0.1"
_STOP_SECONDS = 20
# The variables of the OSCAR authors' SGLang fork would change the cache without showing in a result's settings.
_OWN_VARIABLES = ("SGLANG_OSCAR_", "SGLANG_MIXED_KV_", "SGLANG_ENABLE_MIXED_KV_WINDOWS")


@dataclass(frozen=True)
class Launched:
    process: subprocess.Popen[bytes]
    port: int
    log: Path

    def wait(self, timeout: float) -> str:
        """Return the server's URL once it is healthy."""
        deadline = time.monotonic() + timeout
        while not self._is_healthy():
            self.require_alive()
            if time.monotonic() > deadline:
                raise OscarError(f"The server was not ready within {timeout:g} s. See {self.log}.")
            time.sleep(0.5)
        return f"http://{_HOST}:{self.port}"

    def require_alive(self) -> None:
        if (status := self.process.poll()) is not None:
            raise OscarError(f"The server ended with status {status}{_last_complaint(self.log)}. See {self.log}.")

    def _is_healthy(self) -> bool:
        try:
            with contextlib.closing(http.client.HTTPConnection(_HOST, self.port, timeout=30)) as connection:
                connection.request("GET", "/health")
                return connection.getresponse().status == 200
        except (OSError, http.client.HTTPException):
            return False


@contextlib.contextmanager
def launched(arguments: Sequence[str], log: Path) -> Iterator[Launched]:
    """Run `python -m` with `arguments` and a free port, and stop it with all its children after the block."""
    with socket.socket() as probe:
        probe.bind((_HOST, 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", *arguments, "--host", _HOST, "--port", str(port)]
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_OWN_VARIABLES)}
    environment = VLLM_VARIABLES | environment  # the plugin's defaults, so that the baselines gain from them too
    log.touch(0o600)  # it may quote users' prompts
    with log.open("ab") as output:
        server = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=environment, start_new_session=True
        )
    # Its pipe closes when this process ends, by SIGKILL too. A server left behind would hold the GPUs.
    guard = subprocess.Popen(
        ["/bin/sh", "-c", 'read -r _; kill -s KILL -- "-$0"', str(server.pid)],
        stdin=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    try:
        yield Launched(server, port, log)
    finally:
        try:
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(server.pid, signal.SIGTERM)
                server.wait(_STOP_SECONDS)
        finally:
            guard.communicate()
            server.wait()


def _last_complaint(log: Path) -> str:
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - 20_000))
        lines = file.read().decode(errors="replace").splitlines()
    found = [line.strip() for line in lines if "Error:" in line or "error:" in line or line.startswith("oscar-kv:")]
    return f" ({printable(found[-1]):.300})" if found else ""
