"""Stream moments out of a model and fit a profile to them."""

from oscar_kv.calibration.run import calibrate

__all__ = ["calibrate"]
