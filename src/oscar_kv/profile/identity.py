"""Which model a profile belongs to."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class ModelIdentity:
    """A field is None where it is unknown, as in the original's files; such a field matches any model."""

    name: str | None = None  # for messages only: one model has many paths
    model_type: str | None = None
    layer_count: int | None = None
    query_heads: int | None = None
    kv_heads: int | None = None
    head_dim: int | None = None

    @classmethod
    def from_config(cls, config: Any) -> ModelIdentity:
        text = config.get_text_config(decoder=True)
        heads = text.num_attention_heads
        return cls(
            name=config.name_or_path or None,
            model_type=text.model_type,
            layer_count=text.num_hidden_layers,
            query_heads=heads,
            kv_heads=getattr(text, "num_key_value_heads", None) or heads,
            head_dim=getattr(text, "head_dim", None) or text.hidden_size // heads,
        )

    def differences(self, model: ModelIdentity) -> list[str]:
        found = []
        for field in dataclasses.fields(self):
            ours, theirs = getattr(self, field.name), getattr(model, field.name)
            if field.name != "name" and None not in (ours, theirs) and ours != theirs:
                found.append(f"{field.name} is {ours} in the profile and {theirs} in the model")
        return found
