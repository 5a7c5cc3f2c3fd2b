"""Hugging Face models: loading them, explaining their failures, and the shapes of their layers."""

from oscar_kv.models.failures import explained
from oscar_kv.models.layers import attention_layers, indexed_layers, readers
from oscar_kv.models.loading import (
    cache_argument,
    config_of,
    decoder_of,
    evaluating,
    input_device,
    is_widened,
    load_config,
    load_model,
    load_tokenizer,
    model_class,
    quantization_of,
)
from oscar_kv.profile.identity import is_latent, is_sparse

__all__ = [
    "attention_layers",
    "cache_argument",
    "config_of",
    "decoder_of",
    "evaluating",
    "explained",
    "indexed_layers",
    "input_device",
    "is_latent",
    "is_sparse",
    "is_widened",
    "load_config",
    "load_model",
    "load_tokenizer",
    "model_class",
    "quantization_of",
    "readers",
]
