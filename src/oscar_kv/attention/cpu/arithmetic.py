"""Arithmetic for the kernels, from instructions that every x86-64 and Arm64 processor has."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from oscar_kv.attention.cpu.arguments import BFLOAT16, FLOAT32
from oscar_kv.attention.cpu.language import LANES, Memory, Value, constant, intrinsic, select

_WHOLE = 1.5 * 2**23  # a float of this size has no fraction
_FAINT = -69.0  # e to less than this counts as 0, well before slow subnormal numbers arise


def lane_numbers(kind: str) -> Value:
    return constant(range(LANES), kind)


def fma(left: Any, right: Any, addend: Any) -> Value:
    return intrinsic("fmuladd", left, right, addend)


def magnitude(value: Value) -> Value:
    return intrinsic("fabs", value)


def maximum(first: Any, second: Any) -> Value:
    """`first` if either is NaN."""
    return select(second > first, second, first)


def minimum(first: Any, second: Any) -> Value:
    return select(second < first, second, first)


def nearest(value: Value) -> Value:
    """Round to an integer. Ties go to the even number, as in PyTorch."""
    return value + _WHOLE - _WHOLE


def across(vector: Value, combine: Callable[[Value, Value], Value] = Value.__add__) -> Value:
    """Reduce all lanes to one number."""
    while (half := vector.lanes // 2) > 0:
        vector = combine(vector.pick(range(half)), vector.pick(range(half, 2 * half)))
    return vector


def sums(vectors: Sequence[Value]) -> Value:
    """Lane i is the sum of the lanes of vector i, for 4 or 8 vectors. Only the last shuffles cross register halves."""
    within_halves = (0, 2, 8, 10, 4, 6, 12, 14), (1, 3, 9, 11, 5, 7, 13, 15)
    for _ in range(2):
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [a.pick(within_halves[0], b) + a.pick(within_halves[1], b) for a, b in pairs]
    first, last = vectors[0], vectors[-1]
    return first.pick((0, 1, 2, 3, 8, 9, 10, 11), last) + first.pick((4, 5, 6, 7, 12, 13, 14, 15), last)


def exp(value: Value) -> Value:
    """e^value, for values up to 0."""
    power, rest = _exponential(value)
    return select(value < _FAINT, 0.0, fma(power, rest, power))


def tanh(value: Value) -> Value:
    power, rest = _exponential(maximum(magnitude(value) * -2.0, _FAINT))
    less_one = fma(power, rest, power - 1.0)  # e^x − 1, which stays precise near 0
    return intrinsic("copysign", less_one / (less_one + 2.0), value)


def _exponential(value: Value) -> tuple[Value, Value]:
    """e^value as power·(1 + rest), where `power` is a power of two."""
    shifted = fma(value, math.log2(math.e), _WHOLE)
    whole, coarse = shifted - _WHOLE, 355 / 512  # near ln 2, and short enough to multiply exactly
    small = fma(whole, coarse - math.log(2), fma(whole, -coarse, value))
    series: Any = 1 / math.factorial(7)
    for order in range(6, 0, -1):
        series = fma(series, small, 1 / math.factorial(order))
    return ((shifted.view("i32") + 127) << 23).view("float"), series * small


def from_bfloat16(bits: Value) -> Value:
    return (bits.to("i32") << 16).view("float")


def to_bfloat16(value: Value) -> Value:
    bits = value.view("i32")
    return select(value.equals(value), (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0).to("i16")


def read_floats(format: int, address: Value, channel: Value) -> Value:
    """LANES channels of a vector, as float32."""
    if format == FLOAT32:
        return Memory.at(address, "float").vector(channel)
    bits = Memory.at(address, "i16").vector(channel)
    if format == BFLOAT16:
        return from_bfloat16(bits)
    bits = bits.to("i32")
    size = (bits & 0x7FFF) << 13
    finite = (size.view("float") * 2.0**112).view("i32")  # 112 is the difference of the exponents' biases
    return (select(size < 0x7C00 << 13, finite, size | 0x7F800000) | (bits & 0x8000) << 16).view("float")
