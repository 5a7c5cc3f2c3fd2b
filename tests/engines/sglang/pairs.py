"""Prefill and decode servers, Mooncake over TCP between them, and SGLang's router. Every address is 127.0.0.1."""

import contextlib
import socket
import time

import psutil

from tests.engines.sglang.patience import wait_for
from tests.engines.sglang.servers import (
    FORKING,
    LEAK_CHECKS,
    SERVER,
    Server,
    environment,
    launched,
    require_loading,
    running,
    sglang_python,
)

_VARIABLES = LEAK_CHECKS | {"MC_TCP_BIND_ADDRESS": "127.0.0.1", "MOONCAKE_PROTOCOL": "tcp", "MC_TRANSFER_TIMEOUT": 5}
_VARIABLES |= {"HF_HUB_OFFLINE": 1}
_VARIABLES |= {
    "SGLANG_DISAGGREGATION_HEARTBEAT_INTERVAL": 2,
    "SGLANG_DISAGGREGATION_DEFERRED_DECODE_KV_RELEASE_TIMEOUT": 2,
}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def side(mode, model, profile, folder, *flags, **variables):
    """With SGLang's warm-up, which takes a path of its own here."""
    require_loading("Mooncake", "import mooncake.engine", "libibverbs, libnuma and libcurl")
    command = [*FORKING, "--model-path", model, *(flag for flag in SERVER if flag != "--skip-server-warmup")]
    command += ["--disaggregation-mode", mode, "--disaggregation-transfer-backend", "mooncake_tcp", "--enable-metrics"]
    command += ["--disaggregation-bootstrap-port", port := free_port(), "--max-running-requests", 4, *flags]
    with running(command, folder, OSCAR_KV_PROFILE=profile, **_VARIABLES | variables) as server:
        server.bootstrap_port = port
        yield server


@contextlib.contextmanager
def router(prefill, decode, folder):
    command = [sglang_python(), "-m", "sglang_router.launch_router", "--pd-disaggregation", "--host", "127.0.0.1"]
    command += ["--prefill", str(prefill.http.base_url), str(prefill.bootstrap_port)]
    command += ["--decode", str(decode.http.base_url), "--disable-retries", "--disable-circuit-breaker"]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port())]
    with launched(Server, command, environment(HF_HUB_OFFLINE=1), folder, ("Router ready",)) as front:
        assert wait_for(lambda: time.sleep(0.2) or front.http.get("/readiness").is_success, front.process.pid)
        yield front


def peers(*servers):
    """The addresses that their processes are connected to."""
    roots = [psutil.Process(server.process.pid) for server in servers]
    processes = [process for root in roots for process in (root, *root.children(recursive=True))]
    links = [link for process in processes for link in process.net_connections() if link.raddr]
    return {link.raddr.ip.removeprefix("::ffff:") for link in links}
