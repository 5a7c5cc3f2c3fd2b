"""How much of a used cache serves a new prompt."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from oscar_kv.cache.growing import GrowingCache
from oscar_kv.engines.transformers import generation, positions, states
from oscar_kv.engines.transformers.prompt_learning import is_called_by_learner
from oscar_kv.errors import OscarError

OTHER_WEIGHTS = (
    "The model's weights or adapters have changed since this cache was filled. "
    "Change them back, or call cache.reset() and read the text again."
)


class CannotRollBack(OscarError):
    """The cache is as it was."""


def columns_to_keep(
    packed: GrowingCache, native: Iterable[Any], model: Any, arguments: dict[str, Any], same_weights: bool
) -> int:
    """So that `generate`, given these arguments, answers their prompt and not the cached one.

    Only token ids can be compared, so a prompt that has anything else is read whole.
    """
    ids, embedded, mask = map(arguments.get, ("input_ids", "inputs_embeds", "attention_mask"))
    if not (columns := packed.layout.columns) or embedded is not None:
        return 0
    if not isinstance(ids, Tensor) or ids.ndim != 2 or (mask is not None and mask.shape[-1] > ids.shape[1]):
        if not same_weights:
            raise OscarError(OTHER_WEIGHTS)
        return columns  # a longer mask says that the ids are only the new ones
    others = generation.model_inputs(model, arguments)
    has_media = any(tensor.is_floating_point() for tensor in states.tensors_in(others))
    if not has_media and positions.media_end(model.config, packed):
        others = {}  # without pixels, they are the sizes and token types of the cached images
        if not same_weights:
            raise OscarError(OTHER_WEIGHTS)
    if others or not same_weights or generation.is_speculative(model, arguments) or is_called_by_learner(model):
        return 0
    shared = packed.shared_with(ids)
    if shared is None or (kept := packed.reusable(shared, ids.shape[1])) == columns:
        return columns
    if not kept or generation.changes_rope(model.config, columns, ids.shape[1]):
        return 0
    if not all(states.can_drop(layer, columns - kept, columns) for layer in native):
        raise CannotRollBack(
            f"The prompt goes on from only {shared} of the {columns} cached tokens, and this model's sliding or "
            "linear layers cannot go back. Call cache.reset(), or use a cache.fork() made earlier."
        )
    return kept
