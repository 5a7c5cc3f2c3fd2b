"""`oscar-kv generate`: answer a prompt on the packed cache."""

import dataclasses
import json
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from oscar_kv import defaults
from oscar_kv.cli import options
from oscar_kv.errors import OscarError
from oscar_kv.printing import say

if TYPE_CHECKING:
    from oscar_kv.engines.transformers.answer import Answer

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a prompt can make a model emit terminal escapes


def register(app: typer.Typer) -> None:
    app.command()(generate)


def generate(
    context: typer.Context,
    model: options.ModelArgument,
    prompt: Annotated[str | None, typer.Option(metavar="TEXT", help="The prompt.")] = None,
    prompt_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A file with the prompt or with chat messages; - for stdin.")
    ] = None,
    demo: Annotated[bool, typer.Option("--demo", help="Use the bundled prompt of about 4,000 tokens.")] = False,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text, without the chat template.")] = False,
    profile: options.ProfileOption = None,
    method: options.MethodOption = None,
    bits: options.BitsOption = None,
    group_size: options.GroupSizeOption = None,
    key_clip: options.KeyClipOption = None,
    value_clip: options.ValueClipOption = None,
    sink: options.SinkOption = defaults.SINK,
    recent: options.RecentOption = defaults.RECENT,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest answer.")] = 256,
    temperature: Annotated[float | None, typer.Option(min=0, help="0 is greedy. Default: the model's.")] = None,
    top_p: Annotated[float | None, typer.Option(min=0, max=1, help="Default: the model's.")] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1, help="For sampling.")] = 0,
    device: options.DeviceOption = "auto",
    dtype: options.DtypeOption = "auto",
    attention: options.AttentionOption = "auto",
    fold_values: Annotated[
        bool, typer.Option("--fold-values", help="Fold the values' matrices into the loaded weights.")
    ] = False,
    save_cache: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Keep the prompt and the answer, for --load-cache.")
    ] = None,
    load_cache: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Continue the conversation in a saved cache.")
    ] = None,
    whole_prompt: Annotated[
        bool, typer.Option("--whole-prompt", help="The prompt replaces the loaded text, and reuses what they share.")
    ] = False,
    as_json: options.JsonOption = False,
) -> None:
    """Answer a prompt on a 2-bit cache, and report its size and speed. The first run calibrates."""
    if (prompt is not None) + (prompt_file is not None) + demo != 1:
        raise OscarError("Give one prompt: --prompt TEXT, --prompt-file FILE or --demo.")
    if prompt is not None and not prompt.strip():
        raise OscarError("The prompt is empty. Give some text.")
    if prompt is not None and re.search("[\ud800-\udfff]", prompt):
        raise OscarError("The prompt is not valid Unicode. Use a UTF-8 terminal, or --prompt-file.")
    if any(value is not None and not value < float("inf") for value in (temperature, top_p)):
        raise OscarError("--temperature and --top-p must be finite. Give a number such as 0.7.")

    from oscar_kv.attention import Windows
    from oscar_kv.cache.file import CACHE_FILE, read_snapshot
    from oscar_kv.engines.transformers.answer import DEMO_PROMPT, answer, open_cache, reuse
    from oscar_kv.engines.transformers.checks import cached_fit, require_fit
    from oscar_kv.engines.transformers.placement import require_attention
    from oscar_kv.engines.transformers.prompts import encode_after, encode_prompt
    from oscar_kv.files import require_writable
    from oscar_kv.models import explained, load_config, load_model, load_tokenizer
    from oscar_kv.profile import ModelIdentity
    from oscar_kv.resolve import ProfileRequest, resolve_profile
    from oscar_kv.texts.documents import read_prompt

    # Whatever can be refused without the weights is refused before they load.
    windows = Windows(sink, recent)
    require_attention(attention)
    if save_cache is not None:
        save_cache = require_writable(save_cache, inputs=[prompt_file, Path(profile) if profile else None])
        CACHE_FILE.require_replaceable(save_cache)
    saved = None if load_cache is None else read_snapshot(load_cache)
    if saved is not None:
        if len(saved.ids) > 1 or saved.sequences[0].gaps or saved.ids.min() < 0:
            raise OscarError(f"{load_cache} holds a batch, padding or embeddings. Load it with OscarCache.load.")
        windows = saved.windows
        for name, asked, held in (("sink", sink, windows.sink), ("recent", recent, windows.recent)):
            if asked != held and getattr(context.get_parameter_source(name), "name", None) != "DEFAULT":
                raise OscarError(f"{load_cache} was saved with --{name} {held}. Leave out --{name}.")
    source = "/dev/stdin" if str(prompt_file) == "-" else prompt_file or DEMO_PROMPT
    document = read_prompt(source) if prompt is None else prompt
    config, tokenizer = load_config(model), load_tokenizer(model)
    asked_for: dict[str, Any] = {"profile": profile, "method": method, "group_size": group_size}
    asked_for |= {"key_clip": key_clip, "value_clip": value_clip, "bits": bits}
    if saved is None or whole_prompt:
        ids = encode_prompt(tokenizer, config, document, raw=raw)
    else:
        ids = encode_after(saved, tokenizer, config, document, raw=raw)
    request, identity = ProfileRequest(model, **asked_for), ModelIdentity.from_config(config)
    recipe = (saved and cached_fit(saved, config, identity, request)) or request.find()
    if saved is not None:
        require_fit(saved, config, identity, recipe)
    loaded = load_model(model, dtype=dtype, device=device)
    # A cached profile is renewed if it is outdated or the weights are not its own, unless it filled the saved cache.
    if recipe is None or (profile is None and saved is None):
        recipe = resolve_profile(model, **asked_for, loaded=loaded)

    with explained(model):
        cache = open_cache(loaded[0], recipe, saved, windows, attention=attention, fold_values=fold_values)
        reused = reuse(loaded[0], cache, ids)
        say(_reading(load_cache, whole_prompt, reused, ids.shape[1]))
        result = answer(
            *loaded,
            cache,
            ids,
            max_new_tokens=max_new_tokens,
            sampling={"temperature": temperature, "top_p": top_p},
            seed=seed,
            on_text=(lambda text: None) if as_json else _stream,
            save_to=save_cache,
        )
    if as_json:
        figures: dict[str, Any] = dataclasses.asdict(result)
        figures |= figures.pop("footprint") | ({} if saved is None else {"reused_tokens": reused})
        print(json.dumps({"model": model, "method": recipe.method, **figures}, indent=2))
    else:
        print("\n", *_report(result, recipe.method, windows.size), sep="\n")


def _reading(source: Path | None, whole: bool, reused: int, tokens: int) -> str:
    if source is None:
        return f"Reading {tokens:,} tokens of prompt."
    how = f"replaces the text in {source}" if whole else f"continues {source}"
    return f"The prompt {how}: reusing {reused:,} tokens and reading {tokens - reused:,}."


def _stream(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(_CONTROL.sub("", text).encode(encoding, "replace").decode(encoding), end="", flush=True)


def _size(count: int) -> str:
    return f"{count / 2**20:,.1f} MiB" if count >= 2**20 else f"{count / 2**10:,.1f} KiB"


def _report(result: "Answer", method: str, exact_tokens: int) -> list[str]:
    held, speed = result.footprint, result.tokens_per_second
    tokens = result.prompt_tokens + result.new_tokens - 1  # the last one is never fed back
    cut = " (cut off; see --max-new-tokens)" if result.finish_reason == "length" else ""
    ratio = held.bf16_bytes / held.cache_bytes
    rows = {
        "Tokens": f"{result.prompt_tokens:,} of prompt, {result.new_tokens:,} new{cut}",
        "Cache": f"{_size(held.cache_bytes)}, against {_size(held.bf16_bytes)} at 16 bits"
        + (f" ({ratio:.1f}x smaller)" if ratio > 1 else ""),
        "Bits": f"{held.bits_per_element:.2f} an element with the exact windows, "
        f"{held.history_bits_per_element:.2f} in packed history",
        "Speed": (f"{speed:,.1f} tokens a second; " if speed else "")
        + f"the prompt took {result.prefill_seconds:.1f} s",
        "Method": _CONTROL.sub("", method),
        "Attention": held.attention,
    }
    if tokens <= exact_tokens:
        rows["Note"] = f"All {tokens:,} tokens fit the exact windows, so none was read from codes. Try --demo."
    return [f"{name:<10} {text}" for name, text in rows.items()]
