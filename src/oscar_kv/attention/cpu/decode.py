"""Split-KV attention from a few tokens: a partial output for each split of a sequence, then their combination."""

import math

from oscar_kv.attention.cpu.access import locate, locate_window, read_token, token_address, window_vector
from oscar_kv.attention.cpu.arguments import BLOCK, CODES, FORMATS, GROUPS, MINMAX, PARTIAL, PITCH, TILE
from oscar_kv.attention.cpu.arithmetic import across, exp, fma, from_bfloat16, lane_numbers, maximum, minimum, tanh
from oscar_kv.attention.cpu.language import (
    LANES,
    Memory,
    Record,
    Value,
    Variable,
    as_long_as,
    function,
    join,
    loop,
    select,
    spread,
    when,
)
from oscar_kv.attention.cpu.products import for_block, gemm_pv, gemm_qk, multiply
from oscar_kv.attention.spec import PAGE
from oscar_kv.attention.windows import OFFSET

_LOWEST = -1e30  # the row maximum before any token; finite, so that differences from it are not NaN


def _parts(partial: Memory) -> tuple[Memory, Memory, Memory]:
    """A partial's row maxima [BLOCK], row sums [BLOCK], and outputs [BLOCK, PITCH], which are not normalized."""
    return partial, partial + BLOCK, partial + 2 * BLOCK


@function
def _clear(memory: Memory, count: int) -> None:
    for index in loop(0, count, LANES):
        memory[index] = spread(0.0)


def _zeros(count: int) -> Memory:
    memory = Memory.stack(max(count, LANES))
    _clear(memory, count)
    return memory


def attend_split(step: Record, task: Value) -> None:
    split, head = step.splits[task // step.heads], task % step.heads
    block, sides, partial = step.blocks[split.block], step.sides[head * 2], step.partials + task * PARTIAL
    queries = _zeros(BLOCK * PITCH)
    for query in loop(0, block.queries):
        read_token(step.queries, *_query_index(step, block, head, query), sides.size, queries + query * PITCH)
    _clear(partial, PARTIAL)
    partial[0] = spread(_LOWEST, BLOCK)
    with when(split.start.equals(split.stop)):
        _attend_exact(step, block, sides, head, queries, partial)
    with when(split.start < split.stop):
        _attend_packed(step, block, sides, split, queries, partial)


def _query_index(step: Record, block: Record, head: Value, query: Value) -> tuple[Value, Value]:
    """A query's token in the step's tensors, and its query head."""
    index = block.first + query
    return block.token + index // step.gqa_group, head * step.gqa_group + index % step.gqa_group


@function
def _attend_exact(step: Record, block: Record, sides: Record, head: Value, queries: Memory, partial: Memory) -> None:
    """Attend over the windows, and then causally over the request's new tokens."""
    tiles, packed = Memory.stack(2 * TILE, "i64"), block.packed_stop - block.packed_start
    kept, own = block.start - packed, (block.first + block.queries - 1) // step.gqa_group + 1
    widened = Memory.stack(2 * TILE * PITCH)
    for first in loop(0, kept, TILE):
        count = minimum(kept - first, TILE)
        for index in loop(0, count + LANES - 1 & -LANES):
            position = first + minimum(index, count - 1)
            position += select(position < block.packed_start, 0, packed)
            entry, offset, _ = locate_window(step, block.request_slot, position)
            for side in range(2):
                at, (address, scale) = index + side * TILE, window_vector(sides[side], entry, offset)
                tiles[at] = address
                with when(step.window_bits.equals(8)):
                    tiles[at] = _widen(sides[side], address, scale[0], widened + at * PITCH)
        _attend_floats(step, block, sides, step.kept, tiles, count, count, queries, partial)
    for first in loop(0, own, TILE):
        count = minimum(own - first, TILE)
        for index in loop(0, count + LANES - 1 & -LANES):
            token = block.token + first + minimum(index, count - 1)
            for side in range(2):
                tiles[index + side * TILE] = token_address(step.new[side], token, head)
        _attend_floats(step, block, sides, step.new, tiles, count, first * -1 + 1, queries, partial)


def _widen(side: Record, address: Value, scale: Value, into: Memory) -> Value:
    """Dequantize an 8-bit vector, as `attention/windows.py` does. Returns the address of the result."""
    mean, gains = side.window_mean, side.window_gains
    for channel in loop(0, side.size, LANES):
        codes = (Memory.at(address, "i8").vector(channel).to("i32") - OFFSET).to("float")
        into[channel] = codes * scale / gains.vector(channel) + mean.vector(channel)
    return into.address


@function
def _attend_floats(
    step: Record, block: Record, sides: Record, source: Record, tiles: Memory, count: Value, seen: Value,
    queries: Memory, partial: Memory,
) -> None:  # fmt: skip
    scores, values, start = Memory.stack(BLOCK * TILE), tiles + TILE, spread(0, 1)
    _clear(scores, BLOCK * TILE)
    for format in FORMATS.values():
        with when(source[0].format.equals(format)):
            chunks, ahead = (start, sides.size // LANES), (values[0], sides[1].vector_bytes)
            for_block(gemm_qk, block.queries, format, sides, tiles, count, *chunks, queries, scores, *ahead)
    _online_softmax(step, block, scores, count, seen, sides[1].size, partial)
    shifts = _zeros(BLOCK)
    for format in FORMATS.values():
        with when(source[1].format.equals(format)):
            chunks = start, sides[1].size // LANES
            for_block(
                gemm_pv, block.queries, format, sides[1], values, count, *chunks, scores, shifts, _parts(partial)[2]
            )


@function
def _attend_packed(step: Record, block: Record, sides: Record, split: Record, queries: Memory, partial: Memory) -> None:
    """Attend over codes. One stands for scale·code + offset, so q·k = scale·(q·codes) + offset·Σq in a group."""
    key, value, outputs = sides[0], sides[1], _parts(partial)[2]
    arranged, group_sums, biases = _zeros(BLOCK * PITCH), Memory.stack(BLOCK * GROUPS), Memory.stack(BLOCK)
    _arrange(block, key, queries, arranged, group_sums, biases)
    keys, values, key_scales, value_scales = (Memory.stack(TILE + LANES, "i64") for _ in range(4))
    scores, scratch, shifts = _zeros(BLOCK * TILE), _zeros(BLOCK * TILE), _zeros(BLOCK)
    scales, offsets = Memory.stack(TILE), Memory.stack(TILE)
    pace = key.code_stride + value.code_stride + key.scale_stride
    for first in loop(split.start, split.stop, TILE):
        count = minimum(split.stop - first, TILE)
        lists = [(keys, key.codes, key.code_stride), (key_scales, key.scales, key.scale_stride)]
        lists += [(values, value.codes, value.code_stride), (value_scales, value.scales, value.scale_stride)]
        _list_addresses(step, block.request_slot, first, count, lists)
        ahead = locate(step, block.request_slot, minimum(first + 2 * TILE, split.stop) - 1)[0] + key.codes

        for group in loop(0, key.groups):
            chunks = group * key.group_chunks, (group + 1) * key.group_chunks
            for_block(gemm_qk, block.queries, CODES, key, keys, count, *chunks, arranged, scratch, ahead, pace)
            _read_scales(key, key_scales, count, group, scales, offsets)
            for query in loop(0, block.queries):
                bias, group_sum = biases[query], group_sums[query * GROUPS + group]
                for token in loop(0, count, LANES):
                    at = query * TILE + token
                    own = fma(scales.vector(token), scratch.vector(at), offsets.vector(token) * group_sum)
                    scores[at] = own + select(group > 0, scores.vector(at), bias)

        _online_softmax(step, block, scores, count, count, value.groups * value.group_chunks * LANES, partial)

        for group in loop(0, value.groups):
            _read_scales(value, value_scales, count, group, scales, offsets)
            for query in loop(0, block.queries):
                shift = Variable(0.0, LANES)
                for token in loop(0, count, LANES):
                    weights = scores.vector(query * TILE + token)
                    scratch[query * TILE + token] = weights * scales.vector(token)
                    shift.set(fma(weights, offsets.vector(token), shift))
                shifts[query] = across(shift)
            chunks = group * value.group_chunks, (group + 1) * value.group_chunks
            for_block(gemm_pv, block.queries, CODES, value, values, count, *chunks, scratch, shifts, outputs)


def _arrange(block: Record, key: Record, queries: Memory, into: Memory, group_sums: Memory, biases: Memory) -> None:
    """Rotate the queries and lay them out chunk by chunk. `biases` are their products with the keys' mean."""
    rotated = _zeros(BLOCK * PITCH)
    multiply(queries, key.backward, key.size, rotated)
    for query in loop(0, block.queries):
        bias = Variable(0.0, LANES)
        for channel in loop(0, key.size, LANES):
            bias.set(fma(queries.vector(query * PITCH + channel), key.mean.vector(channel), bias))
        biases[query] = across(bias)
        for group in loop(0, key.groups):
            total = Variable(0.0, LANES)
            for index in loop(group * key.group_chunks, (group + 1) * key.group_chunks):
                chunk = key.chunks[index]
                part = select(lane_numbers("i32") < chunk.lanes, rotated.vector(query * PITCH + chunk.channel), 0.0)
                into[query * PITCH + index * LANES] = part * chunk.unit
                total.set(total + part)
            group_sums[query * GROUPS + group] = across(total)


def _list_addresses(
    step: Record, request_slot: Value, first: Value, count: Value, lists: list[tuple[Memory, Value, Value]]
) -> None:
    """Write the addresses of `count` tokens from position `first` to each (list, offset in a page, stride)."""
    done = Variable(0)
    with as_long_as(lambda: done < count):
        page, offset, _ = locate(step, request_slot, first + done)
        run = minimum(minimum(count - done, offset * -1 + PAGE), step.page_size - (first + done) % step.page_size)
        for addresses, start, stride in lists:
            next_ones = Variable(lane_numbers("i64") * stride + (page + start + offset * stride))
            for index in loop(done, done + run, LANES):
                addresses[index] = next_ones
                next_ones.set(next_ones + stride * LANES)
        done.set(done + run)
    for addresses, _, _ in lists:
        addresses[count] = spread(addresses[count - 1])


@function
def _read_scales(side: Record, tile: Memory, count: Value, group: Value, scales: Memory, offsets: Memory) -> None:
    has_centre = side.rounding.equals(MINMAX)
    index, middle = select(has_centre, group * 2, group), ((spread(1, 1) << side.bits) - 1).to("float") * 0.5

    def read(token: Value, index: Value) -> Value:
        return from_bfloat16(join([Memory.at(tile[token + lane], "i16")[index] for lane in range(LANES)]))

    for token in loop(0, count, LANES):
        scale = read(token, index)
        scales[token], offsets[token] = scale, scale * (middle * -1.0)
        with when(has_centre):
            offsets[token] = offsets.vector(token) + read(token, index + 1)


@function
def _online_softmax(
    step: Record, block: Record, scores: Memory, count: Value, seen: Value, size: Value, partial: Memory
) -> None:
    """Turn a tile's q·k [BLOCK, TILE] into softmax weights in place, and update the partial.

    The request's first new token sees `seen` of the tile's tokens, and each later one sees one more.
    """
    row_maxes, row_sums, outputs = _parts(partial)
    scale, softcap = step.scale, step.softcap
    for query in loop(0, block.queries):
        own, output = scores + query * TILE, outputs + query * PITCH
        visible, highest = (
            minimum(seen + (block.first + query) // step.gqa_group, count),
            Variable(row_maxes[query], LANES),
        )
        for token in loop(0, count, LANES):
            score = Variable(own.vector(token) * scale)
            with when(softcap > 0.0):
                score.set(tanh(score / softcap) * softcap)
            own[token] = shown = select(lane_numbers("i32") < (visible - token).to("i32"), score, -math.inf)
            highest.set(maximum(highest, shown))
        row_max, total = across(highest, maximum), Variable(0.0, LANES)
        for token in loop(0, count, LANES):
            own[token] = weights = exp(own.vector(token) - row_max)
            total.set(total + weights)
        with when(row_max > row_maxes[query]):
            decay = exp(row_maxes[query] - row_max)
            for channel in loop(0, size, LANES):
                output[channel] = output.vector(channel) * decay
            row_maxes[query], row_sums[query] = row_max, row_sums[query] * decay
        row_sums[query] += across(total)


def combine_splits(step: Record, task: Value) -> None:
    """Combine a query block's partials in a fixed order, so that the result does not depend on the threads."""
    block, head = step.blocks[task // step.heads], task % step.heads
    value, stride = step.sides[head * 2 + 1], step.heads * PARTIAL
    partials = step.partials + (block.split * step.heads + head) * PARTIAL
    packed, restored = _zeros(BLOCK * PITCH), _zeros(BLOCK * PITCH)
    exact_weights, packed_weights = Memory.stack(BLOCK), Memory.stack(BLOCK)
    for query in loop(0, block.queries):
        sink_logit = Variable(-math.inf)
        with when(step.sink_logits.address.equals(0).equals(0)):
            sink_logit.set(step.sink_logits[_query_index(step, block, head, query)[1]])
        row_max = Variable(sink_logit)
        for split in loop(0, block.splits):
            row_max.set(maximum(row_max, partials[split * stride + query]))
        total = Variable(exp(sink_logit - row_max))
        for split in loop(0, block.splits):
            row_maxes, row_sums, _ = _parts(partials + split * stride)
            total.set(fma(exp(row_maxes[query] - row_max), row_sums[query], total))
        exact_weights[query], packed_weights[query] = exp(partials[query] - row_max) / total, 0.0
        chunks = _zeros(PITCH)
        for split in loop(1, block.splits):
            row_maxes, row_sums, outputs = _parts(partials + split * stride)
            weight = exp(row_maxes[query] - row_max) / total
            packed_weights[query] += weight * row_sums[query]
            for at in loop(0, value.groups * value.group_chunks * LANES, LANES):
                chunks[at] = fma(outputs.vector(query * PITCH + at), weight, chunks.vector(at))
        for index in loop(0, value.groups * value.group_chunks):  # each overwrites the spare lanes of the last
            packed[query * PITCH + value.chunks[index].channel] = chunks.vector(index * LANES)
    with when(block.splits > 1):
        multiply(packed, value.backward, value.size, restored)
    for query in loop(0, block.queries):
        token, query_head = _query_index(step, block, head, query)
        output = step.output + (token * step.heads * step.gqa_group + query_head) * value.size
        for channel in loop(0, value.size, LANES):
            history = fma(value.mean.vector(channel), packed_weights[query], restored.vector(query * PITCH + channel))
            output[channel] = fma(_parts(partials)[2].vector(query * PITCH + channel), exact_weights[query], history)
