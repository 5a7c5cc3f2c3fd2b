"""How `generate` reads a prompt."""

import inspect
import itertools
from typing import Any

from transformers import Cache, GenerationMixin

from oscar_kv import defaults
from oscar_kv.cache.growing import GrowingCache

_SPECULATIVE = ("prompt_lookup_num_tokens", "assistant_early_exit", "use_mtp")
_BY_TOKEN = ("input_ids", "inputs_embeds")
_PLAIN = {*_BY_TOKEN, "attention_mask", "position_ids", "logits_to_keep", "use_cache", "return_dict"}
_LOOPS_OWN = {"logits_processor", "stopping_criteria", "generation_config", "synced_gpus", "streamer"}
# Some families' linear layers start anew whenever they are given several tokens. These go on from their state.
_RESUMING = ("qwen3_5", "qwen3_next")


def is_speculative(model: Any, arguments: dict[str, Any]) -> bool:
    """Whether `generate` will verify speculative tokens. It then feeds its whole prompt, whatever the cache holds."""
    configs = (arguments.get("generation_config"), model.generation_config)
    return arguments.get("assistant_model") is not None or any(
        arguments.get(name) or any(getattr(config, name, None) for config in configs) for name in _SPECULATIVE
    )


def rope_switch(config: Any) -> tuple[str, int] | None:
    """For a RoPE whose frequencies depend on the length: its type, and the last length that has the first ones."""
    text = config.get_text_config(decoder=True)
    rope = getattr(text, "rope_parameters", None) or {}
    rope = rope.get("full_attention") or rope
    if rope.get("rope_type") == "longrope":
        return "longrope", rope.get("original_max_position_embeddings") or text.original_max_position_embeddings
    return ("dynamic", text.max_position_embeddings) if rope.get("rope_type") == "dynamic" else None


def changes_rope(config: Any, cached: int, prompt: int) -> bool:
    """Whether RoPE used other frequencies for `cached` tokens than it will for a prompt of `prompt` tokens."""
    kind, limit = rope_switch(config) or (None, cached)
    return cached > limit and (kind == "dynamic" or prompt <= limit)


def extras(inputs: dict[str, Any]) -> list[str]:
    """The inputs beside plain text and the cache. They may belong to some of the tokens, or ask for more outputs."""
    given = (
        name for name, value in inputs.items() if not (value is None or value is False or isinstance(value, Cache))
    )
    return sorted(set(given) - _PLAIN - _LOOPS_OWN)


def model_inputs(model: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """Those of `generate`'s arguments that reach the model and may change a key, beside the tokens and the mask."""
    own = {*inspect.signature(GenerationMixin.generate).parameters, *vars(model.generation_config), "tokenizer"}
    names = (name for name in (*extras(arguments), "position_ids") if name not in own)
    return {name: arguments[name] for name in names if arguments.get(name) is not None}


def chunk_size(model: Any, cache: Any) -> int | None:
    """The default size for chunked prefill, or None if the model cannot resume between chunks."""
    linear = any(hasattr(layer, "recurrent_states") for layer in cache.layers)
    if linear and not model.config.model_type.startswith(_RESUMING):
        return None
    return defaults.CHUNK if model.device.type == "cpu" else defaults.GPU_CHUNK


def in_chunks(model: Any, cache: GrowingCache, size: int, /, **inputs: Any) -> Any:
    """Chunked prefill, which returns the last chunk's output. transformers 5.17's cannot follow cached tokens."""
    count = next(inputs[name] for name in _BY_TOKEN if inputs.get(name) is not None).shape[1]
    cached, first = cache.layout.columns, size
    if count > size and (switch := rope_switch(model.config)) and cached + count > switch[1]:
        # Every chunk must get the frequencies of the whole prompt.
        first = count if switch[0] == "dynamic" else max(size, switch[1] + 1 - cached)
    if count <= first:
        return model(**inputs)
    for start, stop in itertools.pairwise([0, *range(first, count, size), count]):
        chunk = {name: inputs[name][:, start:stop] for name in _BY_TOKEN if inputs.get(name) is not None}
        if (positions := inputs.get("position_ids")) is not None:
            chunk["position_ids"] = positions[..., start:stop]
        if (mask := inputs.get("attention_mask")) is not None:
            chunk["attention_mask"] = mask[:, : cached + stop]
        output = model(**inputs | chunk)
    return output
