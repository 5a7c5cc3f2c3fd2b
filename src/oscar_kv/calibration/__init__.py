"""Stream moments out of a model and fit a profile to them."""

import importlib
from typing import TYPE_CHECKING, Any

from oscar_kv.calibration.names import DEFAULT_TOKENS

if TYPE_CHECKING:
    from oscar_kv.calibration.run import calibrate

__all__ = ["DEFAULT_TOKENS", "calibrate"]


def __getattr__(name: str) -> Any:
    # The command line reads `names` to print its help, which should not wait for torch.
    if name != "calibrate":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.run").calibrate
