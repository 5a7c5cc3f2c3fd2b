"""`bench serve`: the same traffic against a server with the 2-bit cache, with its own caches, and with drafts."""

import contextlib
import re
import shutil
import tempfile
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx

from oscar_eval.launch import launched
from oscar_eval.speed import traffic
from oscar_eval.speed.inputs import synthetic_profile
from oscar_eval.speed.traffic import DRAFTS
from oscar_kv.engines.servers import SGLANG, VLLM, Server
from oscar_kv.errors import OscarError
from oscar_kv.models import load_config, load_tokenizer
from oscar_kv.printing import say
from oscar_kv.serving import cards, checks
from oscar_kv.texts.chat import render
from oscar_kv.texts.documents import read_texts
from oscar_kv.texts.prompts import tokenize

OURS, BF16, FP8 = "2-bit", "BF16", "FP8"
_NATIVE = {SGLANG: {BF16: "auto", FP8: "fp8_e4m3"}}
_NATIVE[VLLM] = _NATIVE[SGLANG] | {"TurboQuant": "turboquant_3bit_nc"}  # its smallest
_NGRAM = {
    SGLANG: ["--speculative-algorithm", "NGRAM"],
    VLLM: ["--speculative-config", '{"method":"ngram","num_speculative_tokens":7}'],
}
_REQUESTS = {SGLANG: "--max-running-requests", VLLM: "--max-num-seqs"}
_PATIENCE = 3600  # seconds, for a start that calibrates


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
    servers: dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Setup:
    server: Server
    model: str
    flags: Sequence[str] = ()  # for every server
    profile: str | None = None
    random_weights: bool = False
    together: bool = False  # all servers start at once, and must fit the GPU side by side


def caches_of(server: Server) -> tuple[str, ...]:
    return OURS, *_NATIVE[server], DRAFTS


def command(server: Server, cache: str, model: str, profile: str | None, flags: Sequence[str]) -> list[str]:
    """What follows `python -m`. The flags that we add make the server report, and stream as the plugin does."""
    own, wanted = [server.reports_hits], True
    if server is SGLANG:
        own += ["--enable-metrics", f"--batch-notify-size={cards.OUTPUTS_AT_ONCE}"]
    for word in flags:  # only the server with drafts gets those that begin with --speculative
        if word.startswith("--"):
            wanted = cache == DRAFTS or not word.startswith("--speculative")
        own += [word] * wanted
    if cache in _NATIVE[server]:
        return [*server.launcher, model, "--kv-cache-dtype", _NATIVE[server][cache], *own]
    if cache == DRAFTS:  # it gets one request at a time
        own = [*_NGRAM[server], *own, _REQUESTS[server], "4"]
    return ["oscar_kv", "serve", model, "--engine", server.name, *(["--profile", profile] if profile else []), *own]


def bench_serve(setup: Setup, caches: Sequence[str], load: traffic.Load, kinds: Sequence[str]) -> Result:
    """Each of `kinds` is the name of some traffic, or a file of prompts."""
    if unknown := set(caches) - set(known := caches_of(setup.server)):
        raise OscarError(f"There is no cache {min(unknown)!r} to measure. Use one of: {', '.join(known)}.")
    wanted = [kind if kind in traffic.NAMES else _prompts(setup.model, kind) for kind in kinds]
    rows, servers = [], {}
    with contextlib.closing(each_server(setup, {cache: (cache, []) for cache in caches})) as started:
        for cache, root, facts in started:
            servers[cache] = facts
            rows += traffic.run(root, cache, load, [traffic.ANSWER] if cache == DRAFTS else wanted)
    return Result(rows, speculation(rows, servers.get(DRAFTS, {}).get("speculative_num_draft_tokens")), servers)


def each_server(
    setup: Setup, settings: Mapping[str, tuple[str, list[str]]]
) -> Generator[tuple[str, str, dict[str, Any]], None, None]:
    """For each named cache and its own flags: the name, the URL and the facts of a server that runs meanwhile."""
    checks.require_model(config := load_config(setup.model))
    folder, flags, profile = Path(tempfile.mkdtemp(prefix="oscar-kv-bench-")), setup.flags, setup.profile
    if setup.random_weights:
        flags = ["--load-format", "dummy", *flags]
        if profile is None:
            synthetic_profile(config).save(profile := str(folder / "profile.safetensors"))
    for group in [list(settings)] if setup.together else [[name] for name in settings]:
        with contextlib.ExitStack() as stack:
            say(f"Starting: {', '.join(group)}")
            servers = {}
            for name in group:
                cache, own = settings[name]
                line = command(setup.server, cache, setup.model, profile, [*flags, *own])
                servers[name] = stack.enter_context(launched(line, folder / f"{name}.log"))
            roots = {name: server.wait(_PATIENCE) for name, server in servers.items()}
            for name, root in roots.items():
                yield name, root, _facts(setup.server, root, servers[name].log)
    shutil.rmtree(folder)  # after a failure the logs stay


def _prompts(model: str, file: str) -> traffic.Prompts:
    """A user's own, through the model's chat template. Each reply goes on until the model ends it."""
    if not Path(file).expanduser().exists():
        raise OscarError(f"There is no traffic or file {file!r}. Use a file, or one of: {', '.join(traffic.NAMES)}.")
    tokenizer, config = load_tokenizer(model), load_config(model).get_text_config(decoder=True)
    context = getattr(config, "max_position_embeddings", None) or 2**20
    texts = (render(tokenizer, document, reply=True) for document in read_texts(file))
    prompts = (tokenize(tokenizer, text, special=not tokenizer.chat_template, context=context) for text in texts)
    return traffic.Prompts(Path(file).name, [(ids, min(traffic.LONGEST_REPLY, context - len(ids))) for ids in prompts])


def speculation(rows: Sequence[traffic.Row], drafts: object) -> Speculation | None:
    """`drafts` is the tokens that a step verifies, of which the first is no guess."""
    answers = {row.cache: row for row in rows if row.traffic == traffic.ANSWER}
    if (
        not {OURS, DRAFTS} <= answers.keys()
        or not isinstance(drafts, int)
        or not (tokens := answers[DRAFTS].tokens_per_step)
    ):
        return None
    gain = answers[DRAFTS].tokens_per_second / answers[OURS].tokens_per_second
    return Speculation(gain, tokens, (tokens - 1) / (drafts - 1), tokens / gain)


def _facts(server: Server, root: str, log: Path) -> dict[str, Any]:
    """Under SGLang's names. vLLM tells them only in its log."""
    names = ("attention_backend", "max_total_num_tokens", "speculative_num_draft_tokens")
    if server is SGLANG:
        info = httpx.get(f"{root}/server_info", trust_env=False, timeout=None).json()
        return {name: info.get(name) for name in names}
    text = log.read_text(errors="replace")
    backends = dict.fromkeys(re.findall(r"attention +\| +\d+ \| (\w+)", text))
    tokens = re.findall(r"KV cache size: ([\d,]+) tokens", text)[-1].replace(",", "")
    drafts = re.search(r"num_spec_tokens=(\d+)", text)
    facts = " and ".join(backends).replace("CUSTOM", "oscar"), int(tokens), drafts and int(drafts[1]) + 1
    return dict(zip(names, facts, strict=True))
