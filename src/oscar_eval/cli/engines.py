"""The options of `eval` and `replay` that say where the model runs. Use them as annotations."""

from typing import Annotated, Any

import typer


def option(text: str, metavar: str | None = None) -> Any:
    return typer.Option(help=text, rich_help_panel="Where the model runs", metavar=metavar)


Engine = Annotated[str, option("sglang, vllm, transformers, or auto: a server if one and a GPU are here.")]
SglangArgs = Annotated[str, option('Flags for each server, such as "--tp-size 4".')]
VllmArgs = Annotated[str, option('The same for vLLM, such as "--tensor-parallel-size 4".')]
Dtype = Annotated[str | None, option("For transformers: bfloat16, float16 or float32.")]
Device = Annotated[str | None, option("For transformers: cpu, cuda:0 and so on.")]
Retries = Annotated[int, option("Further tries of a failed request.")]
Timeout = Annotated[float, option("Seconds for one reply, or a server's start.")]
