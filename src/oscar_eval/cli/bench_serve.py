"""`oscar-kv bench serve`: real traffic against SGLang or vLLM servers."""

import dataclasses
import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from oscar_kv.cli.options import JsonOption, ModelArgument, ProfileOption
from oscar_kv.cli.serve import PASS_FLAGS_ON, EngineOption, require_server
from oscar_kv.errors import OscarError


def register(app: typer.Typer) -> None:
    app.command("serve", context_settings=PASS_FLAGS_ON)(bench_serve)


def bench_serve(
    invocation: typer.Context,
    model: ModelArgument,
    engine: EngineOption = None,
    cache: Annotated[
        list[str] | None,
        typer.Option(
            help="2-bit, BF16, FP8, drafts (2-bit with speculation), or vLLM's TurboQuant; repeatable. Default: all."
        ),
    ] = None,
    chats: Annotated[int, typer.Option(min=1, max=4096, help="Short chats that arrive at once.")] = 128,
    agents: Annotated[int, typer.Option(min=1, max=4096, help="Agents that add turns to long histories.")] = 8,
    context: Annotated[
        int, typer.Option(min=1, max=2**22, help="Tokens of an agent's history, and before the long answer.")
    ] = 32000,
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
    """Time to first token and throughput in a server, beside its own caches. Other flags go to the server."""
    server = require_server(engine, model, invocation.args)
    from oscar_eval.speed import serve
    from oscar_kv.texts.documents import read_prompt

    if not isinstance(prompt := text and read_prompt(text), str | None):
        raise OscarError(f"{text} holds a chat, and --text takes plain text. Save it as a .txt file.")
    result = serve.bench_serve(
        model,
        server=server,
        caches=list(dict.fromkeys(cache or serve.caches_of(server))),
        chats=chats,
        agents=agents,
        context=context,
        text=prompt,
        profile=profile,
        random_weights=random_weights,
        together=together,
        flags=invocation.args,
        progress=lambda line: print(line, file=sys.stderr),
    )
    if as_json:
        print(json.dumps(dataclasses.asdict(result), indent=2))
        return
    print(f"{'Traffic':<9}{'Cache':<11}{'Seconds':>9}{'First token':>13}{'Tokens/s':>10}{'Capacity':>12}  Attention")
    for row in sorted(result.rows, key=lambda row: row.traffic):
        facts = result.servers[row.cache]
        print(
            f"{row.traffic:<9}{row.cache:<11}{row.seconds:>9.2f}{row.first_token_seconds:>13.3f}"
            f"{row.tokens_per_second:>10,.0f}{facts['max_total_num_tokens']:>12,}  {facts['attention_backend']}"
        )
    if drafts := result.speculation:
        print(
            f"Speculation: {drafts.gain:.2f}x, with {drafts.acceptance_rate:.0%} of drafts accepted. A step gave "
            f"{drafts.tokens_per_step:.2f} tokens, and took as long as {drafts.step_cost:.2f} plain ones."
        )
