"""Real traffic against servers with the 2-bit cache, with their own caches, and with drafts."""

import contextlib
import re
import shutil
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import httpx

from oscar_eval.speed import traffic
from oscar_eval.speed.model import OURS, synthetic_profile
from oscar_eval.tasks.runners.server import running
from oscar_kv.engines.servers import SGLANG, VLLM, Server
from oscar_kv.errors import OscarError
from oscar_kv.models import load_config, load_tokenizer
from oscar_kv.serving import checks
from oscar_kv.texts.prompts import tokenize

DRAFTS = "drafts"  # the 2-bit cache with speculative decoding
_STOCK = {SGLANG: {"BF16": "auto", "FP8": "fp8_e4m3"}}
_STOCK[VLLM] = _STOCK[SGLANG] | {"TurboQuant": "turboquant_3bit_nc"}  # its smallest
_NGRAM = {
    SGLANG: ["--speculative-algorithm", "NGRAM"],
    VLLM: ["--speculative-config", '{"method":"ngram","num_speculative_tokens":7}'],
}
_REQUESTS = {SGLANG: "--max-running-requests", VLLM: "--max-num-seqs"}
_PATIENCE = 3600  # seconds, for a start that calibrates, or a request


@dataclass(frozen=True)
class Speculation:
    gain: float  # in tokens a second
    tokens_per_step: float
    acceptance_rate: float  # of drafted tokens
    step_cost: float  # in plain steps: the gain is `tokens_per_step` over this


@dataclass(frozen=True)
class Result:
    rows: list[traffic.Row]
    speculation: Speculation | None
    servers: dict[str, dict[str, object]]


def caches_of(server: Server) -> tuple[str, ...]:
    return OURS, *_STOCK[server], DRAFTS


def command(server: Server, cache: str, model: str, profile: str | None, flags: Sequence[str]) -> list[str]:
    """Only the server with drafts gets the flags that begin with --speculative."""
    own, wanted = [], True
    for word in flags:
        if word.startswith("--"):
            wanted = cache == DRAFTS or not word.startswith("--speculative")
        own += [word] * wanted
    if server is VLLM:  # what a request asks of SGLang, and more
        own = ["--stream-interval", str(traffic.STREAM_INTERVAL), server.reports_hits, *own]
    if cache in _STOCK[server]:
        return [*server.launcher, model, "--kv-cache-dtype", _STOCK[server][cache], *own]
    if cache == DRAFTS:  # it gets one request at a time
        own = [*_NGRAM[server], *own, _REQUESTS[server], "4"]
    return ["oscar_kv", "serve", model, "--engine", server.name, *(["--profile", profile] if profile else []), *own]


def bench_serve(
    model: str,
    *,
    server: Server = SGLANG,
    caches: Sequence[str],
    chats: int,
    agents: int,
    context: int,
    text: str | None = None,
    profile: str | None = None,
    random_weights: bool = False,
    together: bool = False,
    flags: Sequence[str] = (),
    progress: Callable[[str], None] = lambda _: None,
) -> Result:
    """One server is timed at a time. With `together` they all start at once, and must fit the GPU side by side."""
    if unknown := set(caches) - set(known := caches_of(server)):
        raise OscarError(f"There is no cache {min(unknown)!r} to measure. Use one of: {', '.join(known)}.")
    checks.require_model(config := load_config(model))
    load = traffic.Load(
        chats, agents, context, config.get_text_config(decoder=True).vocab_size, _tokens(model, text, context)
    )
    folder, rows, servers = Path(tempfile.mkdtemp(prefix="oscar-kv-bench-")), [], {}
    if random_weights:
        flags = ["--load-format", "dummy", *flags]
        if profile is None:
            synthetic_profile(config).save(profile := str(folder / "profile.safetensors"))
    for group in [caches] if together else [[cache] for cache in caches]:
        with contextlib.ExitStack() as stack:
            progress(f"Starting: {', '.join(group)}")
            lines = {cache: command(server, cache, model, profile, flags) for cache in group}
            starts = [_server(line, folder / f"{cache}.log") for cache, line in lines.items()]
            waits = [stack.enter_context(start) for start in starts]
            for cache, http in zip(group, [wait() for wait in waits], strict=True):
                servers[cache] = _facts(server, http, folder / f"{cache}.log")
                for row in traffic.run(http, cache, load, only_answer=cache == DRAFTS, server=server):
                    progress(str(row))
                    rows.append(row)
    shutil.rmtree(folder)  # after a failure the logs stay
    drafts = servers.get(DRAFTS, {}).get("speculative_num_draft_tokens")
    return Result(rows, speculation(rows, drafts), servers)


def speculation(rows: Sequence[traffic.Row], drafts: object) -> Speculation | None:
    """`drafts` is the tokens that a step verifies, of which the first is no guess."""
    answers = {row.cache: row for row in rows if row.traffic == traffic.ANSWER}
    if OURS not in answers or not isinstance(drafts, int) or not (tokens := answers[DRAFTS].tokens_per_step):
        return None
    gain = answers[DRAFTS].tokens_per_second / answers[OURS].tokens_per_second
    return Speculation(gain, tokens, (tokens - 1) / (drafts - 1), tokens / gain)


def _facts(server: Server, http: httpx.Client, log: Path) -> dict[str, object]:
    """Under SGLang's names. vLLM tells them only in its log."""
    names = ("attention_backend", "max_total_num_tokens", "speculative_num_draft_tokens")
    if server is SGLANG:
        info = http.get("/server_info").json()
        return {name: info.get(name) for name in names}
    text = log.read_text(errors="replace")
    backends = dict.fromkeys(re.findall(r"attention +\| +\d+ \| (\w+)", text))
    tokens = re.findall(r"KV cache size: ([\d,]+) tokens", text)[-1].replace(",", "")
    drafts = re.search(r"num_spec_tokens=(\d+)", text)
    facts = " and ".join(backends).replace("CUSTOM", "oscar"), int(tokens), drafts and int(drafts[1]) + 1
    return dict(zip(names, facts, strict=True))


def _tokens(model: str, text: str | None, count: int) -> list[int]:
    if text is None:
        return []
    tokens = tokenize(load_tokenizer(model), text, special=True)
    if len(tokens) < count:
        raise OscarError(f"The text has {len(tokens):,} tokens, and --context is {count:,}. Use a longer one.")
    return tokens[:count]


@contextlib.contextmanager
def _server(arguments: list[str], log: Path) -> Iterator[Callable[[], httpx.Client]]:
    """Starts it on loopback, and yields a function that waits until it is ready."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    with (
        running([sys.executable, "-m", *arguments, "--host", "127.0.0.1", "--port", str(port)], log) as watch,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=_PATIENCE, limits=limits, trust_env=False) as http,
    ):

        def wait() -> httpx.Client:
            for _ in range(_PATIENCE):
                watch()
                with contextlib.suppress(httpx.TransportError):
                    if http.get("/health").is_success:
                        return http
                time.sleep(1)
            raise OscarError(f"The server was not ready within an hour. See {log}.")

        yield wait
