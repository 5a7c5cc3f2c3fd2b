"""How much of a used cache serves a new prompt."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from oscar_kv.cache.growing import GrowingCache
from oscar_kv.engines.transformers import generation, states
from oscar_kv.engines.transformers.checks import NOTHING_NEW
from oscar_kv.errors import OscarError

_MEDIA = ("pixel_values", "input_features", "mm_encoder_outputs")


class CannotRollBack(OscarError):
    """The cache is as it was."""


def columns_to_keep(packed: GrowingCache, stock: Iterable[Any], model: Any, arguments: dict[str, Any]) -> int:
    """So that `generate`, given these arguments, answers their prompt and not the cached one."""
    ids, embedded, mask = map(arguments.get, ("input_ids", "inputs_embeds", "attention_mask"))
    if not (columns := packed.layout.columns):
        return 0
    if embedded is not None:
        if embedded.shape[1] <= columns:  # embeddings cannot be compared, but these cannot be a continuation
            raise OscarError(NOTHING_NEW.format(columns))
        return columns
    if not isinstance(ids, Tensor) or ids.ndim != 2 or (mask is not None and mask.shape[-1] > ids.shape[1]):
        return columns  # a longer mask says that the ids are only the new ones
    # All images have the same ids, and are matched to them by order, so a prompt that has any is read whole.
    media = any(name.startswith(_MEDIA) and value is not None for name, value in arguments.items())
    if media or generation.drafts(model, arguments):
        return 0
    shared = packed.ids.shared_with(ids)
    if shared is None or (kept := packed.reusable(shared, ids.shape[1])) == columns:
        return columns
    if not kept or generation.changes_rope(model.config, columns, ids.shape[1]):
        return 0
    if not all(states.can_drop(layer, columns - kept, columns) for layer in stock):
        raise CannotRollBack(
            f"The prompt goes on from only {shared} of the {columns} cached tokens, and this model's sliding or "
            "linear layers cannot go back. Call cache.reset(), or use a cache.fork() made earlier."
        )
    return kept
