"""What calibration produces, and the files that hold it."""

from oscar_kv.profile.identity import ModelIdentity, Shape
from oscar_kv.profile.loading import load_profile
from oscar_kv.profile.profile import Profile

__all__ = ["ModelIdentity", "Profile", "Shape", "load_profile"]
