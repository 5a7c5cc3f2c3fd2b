"""What a calibration is asked for, checked before any work is done."""

import math
from dataclasses import dataclass

from oscar_kv import defaults
from oscar_kv.codec import Codec, fit_group_size
from oscar_kv.codec.rounding import QUANTIZERS
from oscar_kv.errors import OscarError
from oscar_kv.methods import ALL, BASELINES, CALIBRATED, Method

MIN_TOKENS = 512


@dataclass(frozen=True)
class Settings:
    """The arguments of `calibrate`, which describes them."""

    method: str = defaults.METHOD
    tokens: int = defaults.TOKENS
    group_size: int = defaults.GROUP_SIZE
    bits: float | None = None
    key_clip: float | None = None
    value_clip: float | None = None
    fit_clips: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        if self.method in BASELINES:
            raise OscarError(
                f"The baseline {self.method!r} needs no calibration. Pass it as `--method` where you use it."
            )
        if self.method not in CALIBRATED:
            raise OscarError(f"There is no method {self.method!r} to calibrate. Use one of: {', '.join(CALIBRATED)}.")
        if not isinstance(self.tokens, int) or self.tokens < MIN_TOKENS:
            raise OscarError(f"{self.tokens!r} tokens will not do. Ask for a whole number, at least {MIN_TOKENS}.")
        if not isinstance(self.seed, int) or not 0 <= self.seed < 2**63:
            raise OscarError(f"The seed {self.seed!r} is out of range. Use a whole number from 0 to 2**63 - 1.")
        if self.bits is not None and not (isinstance(self.bits, int | float) and math.isfinite(self.bits)):
            raise OscarError(f"The budget {self.bits!r} is not a number of bits. Give one such as 3.25.")
        clips = [clip for clip in (self.key_clip, self.value_clip) if clip is not None]
        if (clips or self.fit_clips) and not self.traits.clips:
            raise OscarError(f"The method {self.method!r} does not clip. Leave out the clips, or use `paper`.")
        if wrong := [clip for clip in clips if not (isinstance(clip, int | float) and 0 < clip <= 1)]:
            raise OscarError(f"The clip ratio {wrong[0]!r} is out of range. Use a value above 0 and at most 1.")
        fit_group_size(self.group_size, 128)

    @property
    def traits(self) -> Method:
        return ALL[self.method]

    def code_bits(self, *head_dims: int) -> float:
        """The mean bits of a code, at most 4, that the budget leaves beside the scales at these head sizes."""
        groups = sum(Codec(size, 2, fit_group_size(self.group_size, size), "absmax").scale_count for size in head_dims)
        scales = 16 * QUANTIZERS[self.traits.rounding].scales * groups / sum(head_dims)
        if self.bits is None:
            return max(2.0, (self.traits.budget or 0) - scales)
        least = max(defaults.LEAST_BITS, (1 if self.has_one_bit(*head_dims) else 2) + scales)
        if self.bits < least - 1e-9:
            raise OscarError(
                f"A budget of {self.bits:g} bits is too small: with their scales, the codes take {least:.4g} here. "
                "Ask for more, or leave the budget out."
            )
        return min(4.0, self.bits - scales)

    def has_one_bit(self, *head_dims: int) -> bool:
        """Whether heads may get 1-bit codes, whose groups must fill whole 32-bit words."""
        return self.traits.by_head and all(fit_group_size(self.group_size, size) % 32 == 0 for size in head_dims)
