"""A model's config as transformers reads it, which is what profiles describe. SGLang replaces or rewrites many."""

import json
from collections.abc import Callable
from typing import Any

import transformers

from oscar_kv.models import config_of, explained, load_tokenizer


def plain_config(arguments: Any, engines: Any) -> Any:
    """With SGLang's overrides. Its own config, `engines`, stands in for a model that transformers does not know."""
    try:
        fields, _ = transformers.PreTrainedConfig.get_config_dict(arguments.model_path, revision=arguments.revision)
        config = config_of(fields, arguments.model_path)
    except (OSError, KeyError, ValueError):
        return engines
    if config is None:
        return engines
    _override(config, json.loads(arguments.json_model_override_args))
    return config


def tokenizer_loader(path: str | None, trust_remote_code: bool) -> Callable[[str], Any]:
    """For calibration: the server's own tokenizer, where it was told to find another or to run a repository's code."""

    def load(model: str) -> Any:
        from sglang.srt.hf_transformers.tokenizer import get_tokenizer

        if path in (None, model) and not trust_remote_code:
            return load_tokenizer(model)
        with explained(path or model):
            return get_tokenizer(path or model, trust_remote_code=trust_remote_code)

    return load


def _override(config: Any, changes: dict[str, Any]) -> None:
    for name, value in changes.items():
        old = getattr(config, name, None)
        if isinstance(value, dict) and isinstance(old, transformers.PreTrainedConfig):
            old.update(value)
        else:
            merges = name.startswith("rope_") and isinstance(value, dict) and isinstance(old, dict)
            setattr(config, name, old | value if merges else value)  # type: ignore[operator]
