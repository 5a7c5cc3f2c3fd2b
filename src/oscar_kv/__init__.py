"""A 2-bit KV cache for language models. `__version__` and the names in `__all__` are the whole public interface."""

import importlib
from typing import TYPE_CHECKING, Any

from oscar_kv.errors import OscarError

if TYPE_CHECKING:
    from oscar_kv.calibration import calibrate
    from oscar_kv.engines.transformers import OscarCache, disable, enable
    from oscar_kv.profile import Profile, load_profile

__version__ = "0.2.0"
__all__ = ["OscarCache", "OscarError", "Profile", "calibrate", "disable", "enable", "load_profile"]

# Imported on first use: `oscar-kv --help` and SGLang's plugin scan should not pay for torch and transformers.
_HOMES = {
    "OscarCache": "oscar_kv.engines.transformers",
    "Profile": "oscar_kv.profile",
    "calibrate": "oscar_kv.calibration",
    "disable": "oscar_kv.engines.transformers",
    "enable": "oscar_kv.engines.transformers",
    "load_profile": "oscar_kv.profile",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'oscar_kv' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
