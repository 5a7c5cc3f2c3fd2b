"""Runs model-written Python in bubblewrap: no network, no home folder, no writes outside a scratch folder."""

import contextlib
import json
import os
import platform
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
from dataclasses import dataclass
from pathlib import Path

from oscar_eval.tasks.sandbox import seccomp
from oscar_kv.errors import OscarError

_LAUNCHER = Path(__file__).with_name("launcher.py").resolve()
_PYTHON = Path(sys.executable).resolve()
_PACKAGES = sorted({sysconfig.get_path("purelib"), sysconfig.get_path("platlib")})
_ENVIRONMENT = {"PYTHONHASHSEED": "0", "PYTHONUTF8": "1", "OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}


@dataclass(frozen=True)
class Limits:
    cpu_seconds: int = 6  # processor time, so that a busy machine does not change a verdict
    wall_seconds: float = 60  # for programs that wait
    memory_bytes: int = 4 * 2**30
    output_bytes: int = 64 * 2**20  # of stdout, of stderr, and of the scratch folder


@dataclass(frozen=True)
class Outcome:
    error: str | None  # why the program did not end well
    output: str


@dataclass(frozen=True)
class Sandbox:
    bubblewrap: str | None  # None runs programs with the limits alone
    limits: Limits = Limits()
    has_scratch: bool = True  # bubblewrap before 0.7 cannot bound a folder's size, so then nothing is writable

    @classmethod
    def find(cls, *, allow_unsandboxed: bool = False) -> "Sandbox":
        """Bubblewrap if it works here; else an error, unless the user has allowed running without it."""
        try:
            if not (bubblewrap := shutil.which("bwrap")):
                raise OscarError("bubblewrap is not installed")
            if platform.machine() not in seccomp.MACHINES:
                raise OscarError(f"the sandbox does not support {platform.machine()} processors")
            usage = subprocess.run([bubblewrap, "--help"], capture_output=True).stdout
            found = cls(bubblewrap, has_scratch=b"--size" in usage)
            found.run("")
        except (OscarError, OSError) as error:
            if not allow_unsandboxed:
                raise OscarError(
                    f"Grading runs model-written code, and there is no sandbox: {str(error).rstrip('.')}. "
                    "Install bubblewrap and allow user namespaces, pass --no-grade and grade elsewhere, "
                    "or pass --allow-unsandboxed on a machine that you can throw away."
                ) from error
            return cls(None)
        return found

    def run(self, source: str, stdin: str = "", *, as_script: bool = True) -> Outcome:
        """Run one program to its end. Only a fault of the sandbox itself raises, so that it is never graded."""
        try:
            with tempfile.TemporaryDirectory(prefix="oscar-kv-", ignore_cleanup_errors=True) as name:
                folder = Path(name)
                (folder / "program").write_bytes(source.encode(errors="replace"))
                (folder / "stdin").write_bytes(stdin.encode(errors="replace"))
                return self._run(folder, "__main__" if as_script else "solution")
        except OSError as error:
            raise OscarError(f"Cannot run a program: {error}. Check the space in {tempfile.gettempdir()}.") from error

    def _run(self, folder: Path, module: str) -> Outcome:
        with contextlib.ExitStack() as files:
            # Files, not pipes: RLIMIT_FSIZE then bounds the output, and nothing has to drain it meanwhile.
            stdin = files.enter_context((folder / "stdin").open("rb"))
            stdout, stderr, started, rules = (files.enter_context(tempfile.TemporaryFile()) for _ in range(4))
            settings = {
                "program": "/program" if self.bubblewrap else str(folder / "program"),
                "name": module,
                "packages": _PACKAGES,
                "started": started.fileno(),
                "limits": {
                    "RLIMIT_CPU": self.limits.cpu_seconds,
                    "RLIMIT_AS": self.limits.memory_bytes,
                    "RLIMIT_FSIZE": self.limits.output_bytes,
                    "RLIMIT_STACK": 256 * 2**20,
                    "RLIMIT_NOFILE": 64,
                    "RLIMIT_CORE": 0,
                },
            }
            command = [str(_PYTHON), "-SPB", "/launcher" if self.bubblewrap else str(_LAUNCHER), json.dumps(settings)]
            if self.bubblewrap:
                os.pwrite(rules.fileno(), seccomp.single_process_filter(platform.machine()), 0)
                command = [self.bubblewrap, *self._isolation(folder), "--seccomp", str(rules.fileno()), *command]
            process = subprocess.Popen(
                command,
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                pass_fds=(started.fileno(), rules.fileno()),
                cwd=folder,
                env=_ENVIRONMENT | {"LD_LIBRARY_PATH": f"{sys.base_prefix}/lib"},
                start_new_session=True,
            )
            status = _wait(process, self.limits.wall_seconds)
            sizes = [os.fstat(file.fileno()).st_size for file in (stdout, stderr)]
            output = os.pread(stdout.fileno(), sizes[0], 0).decode(errors="replace")
            complaint = os.pread(stderr.fileno(), 4096, max(0, sizes[1] - 4096)).decode(errors="replace")
            last_line = complaint.strip().rpartition("\n")[2]
            if not os.pread(started.fileno(), 1, 0):
                raise OscarError(f"the sandbox did not start ({last_line or f'status {status}'}).")
        if max(sizes) >= self.limits.output_bytes:
            return Outcome("output limit", "")
        if status in (None, -signal.SIGXCPU, 128 + signal.SIGXCPU):
            return Outcome("time limit", "")
        if status:
            return Outcome("memory limit" if "MemoryError" in last_line else last_line[:200] or f"status {status}", "")
        return Outcome(None, output)

    def _isolation(self, folder: Path) -> list[str]:
        system = ["/usr", "/lib", "/lib64", "/etc/ld.so.cache", "/etc/alternatives"]
        python = [str(_PYTHON), f"{sys.base_prefix}/lib", f"{sys.base_prefix}/lib64", *_PACKAGES]
        arguments = ["--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL"]
        # The scratch folder comes first, as Python itself may be installed under /tmp.
        scratch = ["--size", str(self.limits.output_bytes), "--tmpfs"] if self.has_scratch else ["--dir"]
        arguments += [*scratch, "/tmp", "--chdir", "/tmp"]
        for path in system + python:
            arguments += ["--ro-bind-try", path, path]
        arguments += ["--ro-bind", str(folder / "program"), "/program", "--ro-bind", str(_LAUNCHER), "/launcher"]
        # No /proc: container runtimes refuse to mount one. /dev/stdin, which contest programs open, would need it.
        arguments += ["--ro-bind", str(folder / "stdin"), "/dev/stdin"]
        for device in ("/dev/null", "/dev/urandom"):
            arguments += ["--dev-bind", device, device]
        return [*arguments, "--remount-ro", "/"]


def _wait(process: "subprocess.Popen[bytes]", seconds: float) -> int | None:
    """The exit status, or None past the time. Either way, nothing of the process's group is left."""
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        return None
    finally:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
