"""A model's config as transformers reads it, which is what profiles describe. SGLang replaces or rewrites many."""

import json
from typing import Any

import transformers
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES


def plain_config(arguments: Any, engines: Any) -> Any:
    """With SGLang's overrides. Its own config, `engines`, stands in for a model that transformers does not know."""
    try:
        fields, _ = transformers.PreTrainedConfig.get_config_dict(arguments.model_path, revision=arguments.revision)
        config = getattr(transformers, CONFIG_MAPPING_NAMES[fields["model_type"]]).from_dict(fields)
    except (OSError, KeyError, ValueError):
        return engines
    config.name_or_path = arguments.model_path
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
