"""The cache for transformers."""

from oscar_kv.engines.transformers.cache import OscarCache, StepwiseCache

__all__ = ["OscarCache", "StepwiseCache"]
