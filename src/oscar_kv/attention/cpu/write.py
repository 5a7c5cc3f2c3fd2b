"""Writes new tokens, quantized as `codec/rounding.py` does. A SIMD vector holds one channel of LANES tokens."""

import math

from oscar_kv.attention.cpu.access import locate, locate_window, read_token, token_address, window_vector
from oscar_kv.attention.cpu.arguments import BLOCK, FEEDBACK, GROUPS, MINMAX, PITCH
from oscar_kv.attention.cpu.arithmetic import (
    across,
    fma,
    from_bfloat16,
    magnitude,
    maximum,
    minimum,
    nearest,
    to_bfloat16,
)
from oscar_kv.attention.cpu.language import (
    LANES,
    Memory,
    Record,
    Value,
    Variable,
    function,
    intrinsic,
    join,
    loop,
    select,
    spread,
    when,
)
from oscar_kv.attention.cpu.products import multiply
from oscar_kv.attention.windows import OFFSET, TOP
from oscar_kv.codec.rounding import TINY

_SCALES = 2 * GROUPS  # the most that a vector has: a scale and a centre for each group


def _work(step: Record, task: Value) -> tuple[Record, Record, Value, Value]:
    """Unpack a task number into its `Write`, its `Side`, its KV head, and 0 for keys or 1 for values."""
    index = task % (step.heads * 2)
    return step.writes[task // (step.heads * 2)], step.sides[index], index // 2, index % 2


@function
def write_windows(step: Record, task: Value, is_sink: bool) -> None:
    """Write those of a task's tokens that are in the sink, or else those that end up in the ring."""
    write, side, head, which = _work(step, task)
    first, stop = write.start, write.start + write.count
    first = first if is_sink else maximum(first, maximum(step.sink, write.stop - step.ring))
    for position in loop(first, minimum(stop, step.sink) if is_sink else stop):
        entry, offset, inside = locate_window(step, write.request_slot, position)
        target, scale = window_vector(side, entry, offset)
        source = token_address(step.kept[which], write.token + position - write.start, head)
        with when(inside & step.window_bits.equals(8)):
            _narrow(side, Memory.at(source, "float"), Memory.at(target, "i8"), scale)
        with when(inside & step.window_bits.equals(16)):
            for word in loop(0, side.vector_bytes // 4, LANES):
                Memory.at(target, "i32")[word] = Memory.at(source, "i32").vector(word)


def _narrow(side: Record, vector: Memory, codes: Memory, scale: Memory) -> None:
    """Quantize a vector to 8 bits, as `attention/windows.py` does."""
    gained, peak = Memory.stack(PITCH), Variable(0.0, LANES)
    for at in loop(0, side.size, LANES):
        gained[at] = part = (vector.vector(at) - side.window_mean.vector(at)) * side.window_gains.vector(at)
        peak.set(_larger(peak, magnitude(part)))
    scale[0] = unit = across(peak, _larger) / TOP
    for at in loop(0, side.size, LANES):
        level = gained.vector(at) / unit
        codes[at] = (nearest(select(magnitude(level) < TOP + 0.5, level, 0.0)).to("i32") + OFFSET).to("i8")


def _larger(first: Value, second: Value) -> Value:
    """A NaN stays."""
    return select(second.equals(second), maximum(first, second), second)


def write_codes(step: Record, task: Value) -> None:
    write, side, head, which = _work(step, task)
    count = write.count
    centred, rotated, channels = (Memory.stack(LANES * PITCH) for _ in range(3))
    for token in loop(0, count + BLOCK - 1 & -BLOCK):
        vector = centred + token * PITCH
        read_token(step.new[which], write.token + minimum(token, count - 1), head, side.size, vector)
        for channel in loop(0, side.size, LANES):
            vector[channel] = vector.vector(channel) - side.mean.vector(channel)
    for token in loop(0, count, BLOCK):
        multiply(centred + token * PITCH, side.forward, side.size, rotated + token * PITCH)
    tokens = [rotated + minimum(count - 1, lane) * PITCH for lane in range(LANES)]
    for channel in loop(0, side.size):
        channels[channel * LANES] = join([vector[channel] for vector in tokens])

    scales, packed = Memory.stack(_SCALES * LANES, "i16"), Memory.stack(PITCH * LANES, "i32")
    with when(side.rounding.equals(FEEDBACK)):
        _round_with_feedback(side, channels, scales)
    with when(side.rounding > FEEDBACK):
        _round_to_range(side, channels, scales)
    _pack(side, channels, packed)

    for token in loop(0, count):
        page, offset, inside = locate(step, write.request_slot, write.start + token)
        with when(inside):
            codes = Memory.at(page + side.codes + offset * side.code_stride, "i8")
            for byte in loop(0, side.code_stride):
                codes[byte] = packed[byte * LANES + token].to("i8")
            own_scales = Memory.at(page + side.scales + offset * side.scale_stride, "i16")
            for number in loop(0, side.scale_count):
                own_scales[number] = scales[number * LANES + token]


def _top(side: Record) -> Value:
    return ((spread(1, 1) << side.bits) - 1).to("float")


def _code(level: Value, top: Value) -> Value:
    """Clamp and round. NaN gives 0, and shows in the scale instead."""
    return nearest(minimum(maximum(0.0, level), top))


@function
def _round_with_feedback(side: Record, channels: Memory, scales: Memory) -> None:
    """Quantize with error feedback: replace the channels [D, LANES] by their codes, and write `scales`."""
    steps, errors = Memory.stack(_SCALES * LANES), Memory.stack(PITCH * LANES)
    top, length, largest = _top(side), side.group_size * LANES, Variable(0.0, LANES)
    for group in loop(0, side.groups):
        own, peak, squares = channels + group * length, Variable(TINY, LANES), Variable(0.0, LANES)
        for at in loop(0, length, LANES):
            peak.set(maximum(peak, magnitude(own.vector(at))))
        for at in loop(0, length, LANES):
            ratio = own.vector(at) / peak
            squares.set(fma(ratio, ratio, squares))
        rms = maximum(peak * intrinsic("sqrt", squares / side.group_size.to("float")), TINY)
        steps[group * LANES] = step = rms * side.step
        largest.set(maximum(largest, step))
    for group in loop(0, side.groups):
        scales[group * LANES] = to_bfloat16(maximum(steps.vector(group * LANES), largest * 1e-6))

    for first in loop(0, side.size, LANES):  # these channels stay in registers
        rest = [Variable(channels.vector((first + index) * LANES)) for index in range(LANES)]
        strip = side.feedback + first * side.size
        for earlier in loop(0, first):
            error = errors.vector(earlier * LANES)
            (strip + earlier * LANES + side.size * LANES).prefetch()
            for index, channel in enumerate(rest):
                channel.set(fma(error, (strip + earlier * LANES)[index], channel))
        unit = from_bfloat16(scales.vector(first // side.group_size * LANES))
        inverse = spread(1.0) / unit
        for index, channel in enumerate(rest):
            level, at = fma(channel, inverse, top * 0.5), (first + index) * LANES
            channels[at] = code = _code(level, top)
            errors[at] = error = (code - level) * unit
            for later in range(index + 1, LANES):
                rest[later].set(fma(error, (strip + at)[later], rest[later]))


@function
def _round_to_range(side: Record, channels: Memory, scales: Memory) -> None:
    """The same for the `minmax` and `absmax` quantizers."""
    with when(side.clip_rank > 1):
        _clip(side, channels)
    top, length, has_centre = _top(side), side.group_size * LANES, side.rounding.equals(MINMAX)
    for group in loop(0, side.groups):
        own, low, high = channels + group * length, Variable(math.inf, LANES), Variable(-math.inf, LANES)
        for at in loop(0, length, LANES):
            channel = own.vector(at)
            low.set(minimum(low, channel))
            high.set(_larger(high, channel))
        scale = select(has_centre, (high - low) / top, maximum(high, low * -1.0) / (top * 0.5))
        origin, shift, unit = select(has_centre, low, 0.0), select(has_centre, 0.0, top * 0.5), maximum(scale, TINY)
        for at in loop(0, length, LANES):
            own[at] = _code((own.vector(at) - origin) / unit + shift, top)
        scales[select(has_centre, group * 2, group) * LANES] = to_bfloat16(scale)
        with when(has_centre):
            scales[(group * 2 + 1) * LANES] = to_bfloat16((low + high) * 0.5)


def _clip(side: Record, channels: Memory) -> None:
    largest, ranks = Memory.stack(PITCH * LANES), side.clip_rank * LANES  # magnitudes, in falling order
    for rank in loop(0, ranks, LANES):
        largest[rank] = spread(0.0)
    for at in loop(0, side.size * LANES, LANES):
        size = Variable(magnitude(channels.vector(at)))
        for rank in loop(0, ranks, LANES):
            held = largest.vector(rank)
            largest[rank] = maximum(held, size)
            size.set(minimum(size, held))
    limit = largest.vector(ranks - LANES)
    for at in loop(0, side.size * LANES, LANES):
        channels[at] = minimum(maximum(channels.vector(at), limit * -1.0), limit)


def _pack(side: Record, codes: Memory, into: Memory) -> None:
    for byte in loop(0, side.code_stride):
        packed, channel = Variable(spread(0, LANES, "i32")), Variable(byte)
        for shift in loop(0, 8, side.bits):
            packed.set(packed | codes.vector(channel * LANES).to("i32") << shift.to("i32"))
            channel.set(channel + side.code_stride)
        into[byte * LANES] = packed
