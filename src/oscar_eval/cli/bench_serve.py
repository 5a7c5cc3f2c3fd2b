"""`oscar-kv bench serve` and `oscar-kv bench model`: whole SGLang or vLLM servers."""

from pathlib import Path
from typing import Annotated, Any

import typer

from oscar_eval.arguments import require_packages
from oscar_eval.cli.report import Columns, report
from oscar_kv.cli.options import JsonOption, ModelArgument, ProfileOption
from oscar_kv.cli.serve import PASS_FLAGS_ON, EngineOption, require_server
from oscar_kv.errors import OscarError

_SERVE: Columns = {
    "Traffic": "{traffic}",
    "Cache": "{cache}",
    "Tokens/s": "{tokens_per_second:,.0f}",
    "First token s, p50": "{first_token_seconds:.3f}",
    "p99": "{first_token_p99_seconds:.3f}",
    "Between tokens s, p50": "{inter_token_seconds:.4f}",
    "p99 ": "{inter_token_p99_seconds:.4f}",
    "Running": "{most_running:,}",
    "Waiting": "{waiting:,}",
    "Preempted": "{preemptions:,}",
    "Cached": "{cached_share:.0%}",
}
_MODEL: Columns = {
    "Context": "{context:,}",
    "Batch": "{batch:,}",
    "ms": "{milliseconds:.2f}",
    "BF16 batch": "{bf16_batch:,}",
    "BF16 ms": "{bf16_milliseconds:.2f}",
    "BF16 setting": "{bf16_setting}",
    "Against BF16": "{speedup:.2f}×",
    "Against FP8": "{best_fp8_speedup:.2f}×",
}


def register(app: typer.Typer) -> None:
    app.command("serve", context_settings=PASS_FLAGS_ON)(bench_serve)
    app.command("model", context_settings=PASS_FLAGS_ON)(bench_model)


def _count(text: str, most: int = 4096) -> Any:
    return typer.Option(min=1, max=most, help=text)


def bench_serve(
    invocation: typer.Context,
    model: ModelArgument,
    engine: EngineOption = None,
    traffic: Annotated[
        list[str] | None,
        typer.Option(
            help="Fill the card with reasoning, agents, chats, or a file of your prompts; repeatable. "
            "Default: a quick look at answer, chats, read, turns and short."
        ),
    ] = None,
    cache: Annotated[
        list[str] | None,
        typer.Option(
            help="2-bit, BF16, FP8, drafts (2-bit with speculation), or vLLM's TurboQuant; repeatable. "
            "Default: all, or with --traffic the first three."
        ),
    ] = None,
    chats: Annotated[int | None, _count("Requests at once (128; with --traffic, 1,024).")] = None,
    agents: Annotated[int | None, _count("Agents that add turns to long histories (8; with --traffic, 32).")] = None,
    context: Annotated[int, _count("Tokens of an agent's history, and before the long answer.", 2**22)] = 32000,
    seconds: Annotated[int, _count("How long reasoning and agents are measured, once the server is full.", 86400)] = 60,
    text: Annotated[Path | None, typer.Option(help="The long answer's prompt. Default: random tokens.")] = None,
    profile: ProfileOption = None,
    random_weights: Annotated[
        bool, typer.Option("--random-weights", help="Load no weights, and calibrate nothing.")
    ] = False,
    together: Annotated[
        bool, typer.Option("--together", help="Start all servers at once. Limit their memory so that they fit.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Throughput and latency of a server with the 2-bit cache, beside its own caches. Other flags go to the server."""
    server = require_server(engine, model, invocation.args)
    require_packages("bench serve", "aiohttp", "httpx")
    from oscar_eval.speed import serve
    from oscar_eval.speed.traffic import QUICK, Load

    caches = list(dict.fromkeys(cache or serve.caches_of(server)[: 3 if traffic else None]))
    sizes = chats or (1024 if traffic else 128), agents or (32 if traffic else 8), context
    load = Load(*sizes, _vocabulary(model), _tokens(model, text, context) if text else (), seconds=seconds)
    setup = serve.Setup(server, model, invocation.args, profile, random_weights, together)
    result = serve.bench_serve(setup, caches, load, list(dict.fromkeys(traffic or QUICK)))
    notes = [
        f"{name}: {facts['max_total_num_tokens']:,} tokens fit; attention is {facts['attention_backend']}."
        for name, facts in result.servers.items()
    ]
    if any(row.waiting for row in result.rows):
        notes.append("Where requests were still waiting at the end, the times to the first token are lower bounds.")
    if drafts := result.speculation:
        notes.append(
            f"Speculation: {drafts.gain:.2f}x, with {drafts.acceptance_rate:.0%} of drafts accepted. A step gave "
            f"{drafts.tokens_per_step:.2f} tokens, and took as long as {drafts.step_cost:.2f} plain ones."
        )
    report(result, as_json, f"{model} in {server.title}", _SERVE, sorted(result.rows, key=lambda r: r.traffic), notes)


def bench_model(
    invocation: typer.Context,
    model: ModelArgument,
    context: Annotated[
        list[int] | None, typer.Option(min=1, help="Tokens of each prompt; repeatable. Default: 1,024 and 32,000.")
    ] = None,
    splits: Annotated[
        list[int] | None,
        typer.Option(
            min=1, help="Run BF16 on the Triton backend with this many splits; repeatable. Default: SGLang's backend."
        ),
    ] = None,
    profile: Annotated[str | None, typer.Option(help="A profile to time, in place of a random one.")] = None,
    steps: Annotated[int, typer.Option(min=1, help="A third of the decode steps that are timed.")] = 32,
    as_json: JsonOption = False,
) -> None:
    """A decode step in SGLang with random weights, for one request and a full cache. Other flags go to SGLang."""
    server = require_server("sglang", model, invocation.args)
    require_packages("bench model", "aiohttp", "httpx")
    from oscar_eval.speed.model import bench_model as measure
    from oscar_eval.speed.serve import Setup

    setup = Setup(server, model, invocation.args, profile, random_weights=True)
    result = measure(setup, _vocabulary(model), context or (1024, 32000), steps, splits or ())
    title = f"{result.device}: {result.tokens:,} tokens fit, against BF16's {result.bf16_tokens:,}"
    report(result, as_json, title, _MODEL, result.rows)


def _vocabulary(model: str) -> int:
    from oscar_kv.models import load_config

    return load_config(model).get_text_config(decoder=True).vocab_size


def _tokens(model: str, file: Path, count: int) -> list[int]:
    from oscar_kv.models import load_tokenizer
    from oscar_kv.texts.documents import read_prompt
    from oscar_kv.texts.prompts import tokenize

    if not isinstance(text := read_prompt(file), str):
        raise OscarError(f"{file} holds a chat, and --text takes plain text. Save it as a .txt file.")
    if len(tokens := tokenize(load_tokenizer(model), text, special=True)) < count:
        raise OscarError(f"The text has {len(tokens):,} tokens, and --context is {count:,}. Use a longer one.")
    return tokens[:count]
