"""SGLang's requests and batches, as the cache reads them."""

import inspect
from typing import Any

import numpy as np

from oscar_kv.cache.sinks import Key, sink_key


def key_of(request: Any, sink: int) -> Key:
    """The key is None while the sink has too few tokens, or if embeddings replace them."""
    prompt = request.origin_input_ids[:sink]  # now, as an abort may replace the prompt
    embedded = request.input_embeds is not None or request.positional_embed_overrides is not None

    def key() -> bytes | None:
        tokens = [*prompt, *request.output_ids[: sink - len(prompt)]]
        if len(tokens) < sink or embedded or request.skip_radix_cache_insert:
            return None
        tenant = request.extra_key, request.cache_salt, request.lora_id
        images = request.media_prefix_identity.at(sink - 1)  # SGLang does not trust the tokens to tell them apart
        return sink_key(tokens, tenant if images is None else (*tenant, images.hex()))

    return key


def images_are_causal(model: Any, text_config: Any) -> bool:
    """Whether image tokens attend causally. A model that would build another mask for them cannot be served."""
    if getattr(text_config, "use_bidirectional_attention", None):
        return False
    if hasattr(model, "attention_instances"):
        return "token_type_ids" not in inspect.signature(model.model.forward).parameters
    # Only Gemma 4's masks wait for that setting.
    return not hasattr(model, "prepare_attn_masks") or text_config.model_type.startswith("gemma4")


def of_batch(batch: Any) -> tuple[np.ndarray, np.ndarray, int]:
    """A step's request slots [n], their seq_lens [n] after it, and its prompt tokens."""
    slots = batch.req_pool_indices_cpu.numpy()
    if batch.forward_mode.is_extend_without_speculative():
        return slots, np.add(batch.prefix_lens, batch.extend_lens), sum(batch.extend_lens)
    if batch.forward_mode.is_decode():
        return slots, batch.seq_lens_cpu.numpy(), 0
    # Only the device knows how many of the last step's speculative tokens were accepted.
    return slots, np.array([request.seqlen for request in batch.reqs]), 0
