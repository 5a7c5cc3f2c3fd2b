"""SGLang's requests, as the cache's records."""

import functools
import inspect
from typing import Any

from oscar_kv.cache.sinks import sink_key
from oscar_kv.cache.slots import Key, Request


def key_of(request: Any, sink: int) -> Key:
    return functools.partial(_key, request, sink)


def _key(request: Any, sink: int) -> bytes | None:
    """Hash the sink's tokens. None if there are too few, embeddings replace them, or an abort may have."""
    tokens = [*request.origin_input_ids[:sink], *request.output_ids[:sink]][:sink]
    unknown = len(tokens) < sink or request.finished() or request.to_finish is not None
    embedded = request.input_embeds is not None or request.positional_embed_overrides is not None
    if unknown or embedded or request.skip_radix_cache_insert:
        return None
    return sink_key(tokens, (request.extra_key, request.cache_salt, request.lora_id))


def images_are_causal(model: Any, text_config: Any) -> bool:
    """Whether image tokens attend causally. A model that would build another mask for them cannot be served."""
    if getattr(text_config, "use_bidirectional_attention", None):
        return False
    if hasattr(model, "attention_instances"):
        return "token_type_ids" not in inspect.signature(model.model.forward).parameters
    # Only Gemma 4's masks wait for that setting.
    return not hasattr(model, "prepare_attn_masks") or text_config.model_type.startswith("gemma4")


def of_batch(batch: Any, sink: int) -> list[Request]:
    if batch.forward_mode.is_extend_without_speculative():
        starts, counts = batch.prefix_lens, batch.extend_lens
    else:
        # Only the device knows how many of the last step's speculative tokens were accepted.
        exact = batch.forward_mode.is_decode()
        ends = batch.seq_lens_cpu.tolist() if exact else [request.seqlen for request in batch.reqs]
        starts, counts = [end - 1 for end in ends], [1] * len(ends)
    columns = zip(batch.reqs, batch.req_pool_indices_cpu.tolist(), starts, counts, strict=True)
    return [Request(slot, start, start + count, key_of(request, sink)) for request, slot, start, count in columns]
