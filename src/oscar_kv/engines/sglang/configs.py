"""A model's config as transformers reads it, which is what profiles describe. SGLang replaces or rewrites many."""

import json
from collections.abc import Callable
from typing import Any

import transformers

from oscar_kv.engines.sglang.upstream import get_tokenizer
from oscar_kv.models import config_of, explained, load_tokenizer


def plain_config(arguments: Any, sglang_config: Any) -> Any:
    """Load the config with SGLang's overrides. `sglang_config` stands in if transformers cannot read it."""
    try:
        fields, _ = transformers.PreTrainedConfig.get_config_dict(arguments.model_path, revision=arguments.revision)
        config = config_of(fields, arguments.model_path)
    except (OSError, KeyError, ValueError):
        return sglang_config
    if config is None:
        return sglang_config
    _override(config, json.loads(arguments.json_model_override_args))
    return config


def tokenizer_loader(path: str | None, trust_remote_code: bool) -> Callable[[str, str | None], Any]:
    """Load calibration's tokenizer as the server does, if its flags name another or allow a repository's code."""

    def load(model: str, revision: str | None) -> Any:
        if path in (None, model) and not trust_remote_code:
            return load_tokenizer(model, revision)
        with explained(path or model):
            return get_tokenizer(path or model, trust_remote_code=trust_remote_code, tokenizer_revision=revision)

    return load


def _override(config: Any, changes: dict[str, Any]) -> None:
    for name, value in changes.items():
        old = getattr(config, name, None)
        if isinstance(value, dict) and isinstance(old, transformers.PreTrainedConfig):
            old.update(value)
        else:
            merges = name.startswith("rope_") and isinstance(value, dict) and isinstance(old, dict)
            setattr(config, name, old | value if merges else value)  # type: ignore[operator]
