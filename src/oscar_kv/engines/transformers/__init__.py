"""The cache for transformers."""

from oscar_kv.engines.transformers.cache import OscarCache, StepwiseCache
from oscar_kv.engines.transformers.footprint import Footprint
from oscar_kv.engines.transformers.switch import disable, enable

__all__ = ["Footprint", "OscarCache", "StepwiseCache", "disable", "enable"]
