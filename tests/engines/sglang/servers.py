"""Real SGLang servers on the CPU, in an environment of their own, reached over loopback."""

import contextlib
import copy
import functools
import os
import re
import signal
import socket
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

import httpx
import pytest
import torch

from oscar_kv import OscarCache
from oscar_kv.methods import traits
from oscar_kv.models import cache_argument
from tests.engines.sglang import patience
from tests.engines.sglang.patience import wait_for

ROOT = Path(__file__).parents[3]
CPU = ["--device", "cpu", "--dtype", "float32", "--mem-fraction-static", "0.9"]
CHUNK = 192  # shorter than the ring, so that a chunk can follow one that left the ring part full
SERVER = [*CPU, "--max-total-tokens", "8192", "--chunked-prefill-size", str(CHUNK), "--sleep-on-idle"]
_NEVER = 1800  # seconds, for a request or a step that takes one or two
NO_WATCHDOG = ["--watchdog-timeout", str(_NEVER)]
SERVER += ["--skip-server-warmup", "--grammar-backend", "none", *NO_WATCHDOG]
FORKING = ["tests.engines.sglang.stand_ins", "--kv-cache-dtype", "int2"]
DRAFTING = [
    *FORKING,
    "--speculative-draft-attention-backend",
    "torch_native",
    "--cuda-graph-backend-decode",
    "disabled",
]
# SGLang stops if a slot or a row is unaccounted for, after any step or whenever it is idle.
LEAK_CHECKS = {f"SGLANG_ENABLE_STRICT_MEM_CHECK_DURING_{when}": 1 for when in ("IDLE", "BUSY")}
# Arithmetic in another order tips a few codes. A cache without its sink, or a 16-bit one, is off by ten times this.
CLOSE = {"atol": 0.02, "rtol": 0}
# In a crowd a prompt is cut elsewhere. Its tokens then read other ones at 8 bits, which tips more codes.
CUT_ELSEWHERE = {"atol": 0.05, "rtol": 0}
LONG = pytest.mark.skipif(not os.environ.get("OSCAR_KV_TEST_LONG"), reason="slow: set OSCAR_KV_TEST_LONG=1")


def _skip_outside_ci(reason):
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def sglang_python():
    python = Path(os.environ.get("OSCAR_KV_SGLANG_PYTHON") or ROOT / ".venv-sglang/bin/python")
    if not python.exists():
        _skip_outside_ci(f"{python} does not exist: run scripts/sglang-cpu-env.sh, or set OSCAR_KV_SGLANG_PYTHON")
    return str(python)


@functools.cache
def _last_error(code):
    ended = patience.run([sglang_python(), "-c", code], env=environment())
    return ended.stderr.strip().rpartition("\n")[2] or "it crashed" if ended.returncode else None


def require_loading(what, code, packages):
    """Skip if `code`, which loads a native part of SGLang's and none of ours, fails."""
    if error := _last_error(code):
        _skip_outside_ci(f"{what} cannot load ({error}): install {packages}, or run scripts/test")


def require_file_storage():
    code = "from sglang.srt.mem_cache.cpp_utils.native_hash import ensure_native_hash; ensure_native_hash()"
    require_loading("The hash of SGLang's file storage", code, "g++, ninja and OpenSSL's headers")


def environment(**more):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("SGLANG_")}
    inherited.pop("PYTHONDONTWRITEBYTECODE", None)
    return {
        **inherited,
        "PYTHONPATH": os.pathsep.join(map(str, (ROOT / "src", ROOT, Path(__file__).parent))),
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
        "OMP_WAIT_POLICY": "PASSIVE",
        "GLOO_SOCKET_IFNAME": "lo",
        "NO_PROXY": "127.0.0.1",
        "SGLANG_HOST_IP": "127.0.0.1",
        "SGLANG_EXTERNAL_MODEL_PACKAGE": "few_models",
        **{name: str(value) for name, value in more.items()},
    }


def two_ranks(pairs=1):
    """Variables for --tp-size 2, or for so many pairs of ranks."""
    cores = sorted(os.sched_getaffinity(0))
    return {"SGLANG_CPU_OMP_THREADS_BIND": "|".join([f"{cores[0]}|{cores[-1]}"] * pairs)}


@dataclass
class Answer:
    tokens: list[int]
    logprobs: torch.Tensor
    cached: int
    retractions: int
    steps: int = 0  # that verified drafts
    top_ids: torch.Tensor | None = None
    top: torch.Tensor | None = None
    tiers: tuple[int, ...] = ()  # cached tokens that came from the device, the host and storage


@dataclass
class Server:
    http: httpx.Client
    process: subprocess.Popen
    log_path: Path

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    def generate(self, prompt, count, **fields):
        sampling = {"temperature": 0, "max_new_tokens": count, "ignore_eos": True}
        body = {"input_ids": prompt, "sampling_params": sampling, "return_logprob": True, **fields}
        info = self.http.post("/generate", json=body).raise_for_status().json()["meta_info"]
        scored = info.get("output_token_logprobs") or []
        tokens, logprobs = [row[1] for row in scored], torch.tensor([row[0] for row in scored])
        answer = Answer(tokens, logprobs, info["cached_tokens"], info["num_retractions"], info.get("spec_verify_ct", 0))
        details = info.get("cached_tokens_details") or {}
        answer.tiers = tuple(details.get(tier) or 0 for tier in ("device", "host", "storage"))
        if top := info.get("output_top_logprobs"):
            answer.top, answer.top_ids = (torch.tensor([[one[at] for one in row] for row in top]) for at in (0, 1))
        return answer

    def metric(self, name, **labels):
        """The values of the series that have these labels."""
        lines = re.findall(rf"^{name}\{{(.*)\}} (\S+)$", self.http.get("/metrics", follow_redirects=True).text, re.M)
        return [float(value) for have, value in lines if all(f'{k}="{v}"' in have for k, v in labels.items())]


def running(arguments, folder, **variables):
    """`arguments` follow `python -m`."""
    if "--hicache-storage-backend" in arguments:
        require_file_storage()
    command = [sglang_python(), "-m", *map(str, arguments)]
    return launched(Server, command, environment(**variables), folder, ("ready to roll", "Uvicorn running"))


@contextlib.contextmanager
def launched(kind, command, variables, folder, ready_lines, **client):
    """Either engine's server on a free port, once its log has all of `ready_lines`."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [*command, "--port", str(port)]
    log_path = Path(folder, f"server-{port}.log")
    with (
        log_path.open("wb") as log,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=_NEVER, trust_env=False, **client) as http,
    ):
        process = subprocess.Popen(command, env=variables, stdout=log, stderr=log, start_new_session=True)
        server = kind(http, process, log_path)

        def settled():
            time.sleep(0.5)
            with socket.socket() as caller:  # SGLang can log that it is ready before it listens
                ready = all(line in server.log for line in ready_lines) and not caller.connect_ex(("127.0.0.1", port))
            return ready or process.poll() is not None

        try:
            if not wait_for(settled, process.pid) or process.poll() is not None:
                pytest.fail(f"The server did not start:\n{server.log[-6000:]}", pytrace=False)
            yield server
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def random_tokens(count, seed):
    return torch.randint(3, 259, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


@torch.no_grad()
def last_logprobs(model, cache, tokens):
    logits = model(torch.tensor([tokens], device=model.device), logits_to_keep=1, **cache_argument(model, cache)).logits
    return logits[0, -1].float().log_softmax(-1).cpu()


def server_cache(model, profile, kind=OscarCache, **options):
    """A cache with a server's default windows. Only on a `folded` model do 8 bits round the values as a server's do."""
    return kind(model, profile, **{"window_bits": traits(profile.method).window_bits} | options)


def folded(model, profile):
    OscarCache(model := copy.deepcopy(model), profile, fold_values=True)
    return model


def after_a_hit(model, profile, earlier, cached):
    """The cache of a request that found `cached` tokens of an earlier prompt: their codes and sink, and no ring."""
    cache = server_cache(model, profile)
    for start in range(0, len(earlier), CHUNK):
        last_logprobs(model, cache, earlier[start : start + CHUNK])
    assert len(earlier) - cached >= 256
    cache.crop(cached - len(earlier))
    return cache


def stepwise(model, cache, prompt, tokens, chunk=CHUNK):
    """The log-probabilities that lead to each of `tokens`, with the server's chunks, after what `cache` holds."""
    for start in range(cache.get_seq_length(), len(prompt), chunk):
        steps = [last_logprobs(model, cache, prompt[start : start + chunk])]
    return torch.stack(steps + [last_logprobs(model, cache, [token]) for token in tokens[:-1]])


def replay(model, profile, prompt, answer, *, cache=None, chunk=CHUNK):
    """What `OscarCache` gives an answer's tokens."""
    cache = server_cache(model, profile) if cache is None else cache
    return stepwise(model, cache, prompt, answer.tokens, chunk)[range(len(answer.tokens)), answer.tokens]


def require_cold_and_hit(server, model, profile, **fields):
    first = random_tokens(768, seed=20)
    second = first[:500] + random_tokens(280, seed=21)
    fresh, hit = server.generate(first, 8, **fields), server.generate(second, 8, **fields)
    assert (fresh.cached, hit.cached) == (0, 448)
    torch.testing.assert_close(fresh.logprobs, replay(model, profile, first, fresh), **CLOSE)
    cache = after_a_hit(model, profile, first, 448)
    torch.testing.assert_close(hit.logprobs, replay(model, profile, second, hit, cache=cache), **CLOSE)
