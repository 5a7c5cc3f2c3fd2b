"""Spares a hybrid model's decode steps the metadata that cannot have changed.

Our blocks hold few recurrent states, so such a model has many cache groups, and vLLM prepares each one in every step.
All but the first of a kind only copy their states' block numbers into a buffer of the CUDA graph's. Those numbers stay
as they are while the same requests replay the same graph in the same blocks.
"""

from typing import Any

from oscar_kv.engines.vllm import upstream
from oscar_kv.engines.vllm.backend import Backend

Groups = list[list[Any]]  # vLLM's attention groups, by cache group


class Replays:
    def __init__(self, config: upstream.VllmConfig) -> None:
        self._config = config
        self._last: tuple[bytes, bytes, int] | None = None
        self._changing: Groups | None = None

    def forget(self) -> None:
        """Call it when any request gets blocks, and for each step that is no replay for real requests."""
        self._last = None

    def groups_to_prepare(self, groups: Groups, batch: upstream.InputBatch) -> Groups:
        """Those of `groups` whose metadata a full graph needs for this `batch`."""
        block_size = self._config.cache_config.mamba_block_size
        if not block_size or self._config.num_speculative_tokens:  # with drafts, only the device knows the seq_lens
            return groups
        columns = batch.num_computed_tokens_np // block_size
        last, self._last = self._last, (batch.idx_mapping_np.tobytes(), columns.tobytes(), batch.num_reqs_after_padding)
        if last != self._last:
            return groups
        if self._changing is None:
            kinds: set[tuple[Any, type]] = set()
            self._changing = [[group for group in own if _changes(group, kinds)] for own in groups]
        return self._changing


def _changes(group: Any, kinds: set[tuple[Any, type]]) -> bool:
    """This is vLLM's own rule for the groups that reuse an earlier one's metadata. Ours have none."""
    builder = group.get_metadata_builder(0)
    if not (builder.supports_update_block_table and isinstance(group.kv_cache_spec, upstream.MambaSpec)):
        return group.backend is not Backend
    is_first = (kind := (group.kv_cache_spec, type(builder))) not in kinds
    kinds.add(kind)
    return is_first
