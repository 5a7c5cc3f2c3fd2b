"""A model's config as transformers reads it, which is what profiles describe. SGLang replaces or rewrites many."""

import json
from typing import Any

import transformers

from oscar_kv.models import config_of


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


def _override(config: Any, changes: dict[str, Any]) -> None:
    for name, value in changes.items():
        old = getattr(config, name, None)
        if isinstance(value, dict) and isinstance(old, transformers.PreTrainedConfig):
            old.update(value)
        else:
            merges = name.startswith("rope_") and isinstance(value, dict) and isinstance(old, dict)
            setattr(config, name, old | value if merges else value)  # type: ignore[operator]
