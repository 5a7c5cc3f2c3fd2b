"""From a command's options to its methods, its engine and its folder. A run against --base-url loads no torch."""

import dataclasses
import os
import re
from pathlib import Path
from typing import Any

from oscar_eval.arguments import require_packages
from oscar_eval.tasks.folder import Run
from oscar_eval.tasks.options import BF16, SERVER_DTYPES, Options
from oscar_eval.tasks.runners.base import Runner
from oscar_eval.tasks.runners.server import ServerRunner, can_serve
from oscar_eval.tasks.suites.base import digest
from oscar_kv import defaults
from oscar_kv.engines import servers
from oscar_kv.errors import OscarError
from oscar_kv.methods import CALIBRATED, traits
from oscar_kv.printing import say

# These add to a run, or leave its replies alone. Changing any other option names another default folder.
_SAME_RUN = (
    "tasks",
    "methods",
    "seeds",
    "engine",
    "base_url",
    "concurrency",
    "retries",
    "timeout",
    "allow_unsandboxed",
    "no_grade",
    "match",
)


def with_methods(options: Options) -> Options:
    """By default: bf16, and the method that would be deployed."""
    methods = tuple(dict.fromkeys(options.methods))
    if not methods and options.base_url is not None:
        methods = ("served",)
    elif not methods and options.profile:
        from oscar_kv.resolve import resolve_profile

        methods = (BF16, resolve_profile(options.model, profile=options.profile).method)
    return dataclasses.replace(options, methods=methods or (BF16, defaults.METHOD))


def choose_engine(options: Options) -> str:
    engine = "base-url" if options.base_url is not None else options.engine
    if engine == "auto":
        import torch

        fits = not (options.dtype or options.device) and all(map(can_serve, options.methods))
        server = servers.choose("sglang" if options.sglang_args else "vllm" if options.vllm_args else None)
        is_faster = fits and server.is_installed and torch.cuda.is_available()
        engine = server.name if options.server_flags or is_faster else "transformers"
    options.refuse_unless(engine == "sglang", "--engine sglang", "sglang_args")
    options.refuse_unless(engine == "vllm", "--engine vllm", "vllm_args")
    options.refuse_unless(engine == "transformers", "--engine transformers", "dtype", "device")
    return engine


def make_runner(engine: str, options: Options, tokenizer: Any, folder: Path) -> Runner:
    if engine != "transformers":
        require_packages("Asking a server", "openai")
    if engine == "base-url":
        from oscar_eval.tasks.runners.http import UrlRunner

        return UrlRunner(options, tokenizer)
    if engine in servers.SERVERS:
        return ServerRunner(servers.SERVERS[engine], options, tokenizer, folder, say)
    from oscar_eval.tasks.runners.local import LocalRunner

    return LocalRunner(options)


def tokenizer_and_context(options: Options) -> tuple[Any, int | None]:
    """The model's tokenizer and context length. Behind --base-url either may be unknown, and is None."""
    if options.base_url is not None and options.tokenizer is None and not options.has_lengths:
        return None, None
    from oscar_kv.models import load_config, load_tokenizer

    if options.base_url is not None:
        try:
            return load_tokenizer(options.tokenizer or options.model), None
        except OscarError as error:
            raise OscarError(f"{error} With --base-url, --tokenizer can name the model's id or folder.") from error
    context = getattr(load_config(options.model).get_text_config(decoder=True), "max_position_embeddings", None)
    if extended := re.search(
        r"--(?:context-length|max[-_]model[-_]len)[= ]([0-9]+)([kK]?)", " ".join(options.server_flags)
    ):
        context = int(extended[1]) * {"": 1, "k": 1000, "K": 1024}[extended[2]]
    return load_tokenizer(options.model), context


def default_folder(options: Options, engine: str) -> Path:
    """Named by the model and a hash of the options. Defaults are left out, so that a new option moves no run."""
    chosen = {
        field.name: value
        for field in dataclasses.fields(options)
        if field.name not in _SAME_RUN and (value := getattr(options, field.name)) != field.default
    }
    label = re.sub(r"[^A-Za-z0-9_.-]+", "-", os.path.basename(os.path.abspath(options.model)))[:80]
    return Path("oscar-eval", f"{label}-{digest(engine, chosen)[:8]}")


def shared_settings(options: Options, engine: str, tokenizer: Any, stored: dict[str, Any]) -> dict[str, Any]:
    """What decides the replies of every method. `stored` is what the folder says."""
    shared = {"model": options.model, "engine": engine, "sink": options.sink, "recent": options.recent}
    if tokenizer is not None:  # the template's text, since what it writes may hold the date
        shared["chat_template"] = digest(tokenizer.chat_template)
    if engine == "base-url":
        return shared
    from oscar_eval.tasks.checkpoints import files_digest, weights_digest

    flags = "vllm_args" if engine == "vllm" else "sglang_args"
    shared |= {"weights": weights_digest(options.model, stored.get("weights")), flags: options.server_flags}
    shared |= {"dtype": options.dtype, "device": options.device}
    return shared | {"model_files": files_digest(options.model, options.server_flags)}


def stored_settings(
    options: Options, engine: str, tokenizer: Any, before: Run
) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """What decides the replies: for the whole run, and for each method. `before` is what the folder holds."""
    shared = shared_settings(options, engine, tokenizer, before.settings)
    if engine == "base-url":
        return shared, {method: {"base_url": options.api_root} for method in options.methods}
    from oscar_eval.tasks.runners.profiles import verify_profile

    methods: dict[str, dict[str, Any]] = {method: {} for method in options.methods}
    for method, settings in methods.items():
        has_replies = any(key.method == method and result.reply for key, result in before.results.items())
        settings |= options.window_settings(method, before.methods.get(method, {}) if has_replies else {})
        if method in CALIBRATED:
            settings["profile"] = {None: "calibrated", "zoo": "zoo"}.get(options.profile, "file")
            if has_replies:
                verify_profile(options, method, before.profile_path(method))
                del settings["profile"]  # the same one may now come from elsewhere
        if not traits(method).windows:
            settings["exact_windows"] = False
        if method in SERVER_DTYPES and engine in servers.SERVERS:
            settings["kv_cache_dtype"] = SERVER_DTYPES[method]
    return shared, methods
