"""The inner loops for a block of queries: QK with a tile of keys, PV with a tile of values, and rotation.

A tile is a list of its vectors' addresses, so any paging costs the same. The last repeats up to a multiple of LANES.
Codes are used as whole numbers; their scales apply to the scores and the weights.
"""

from collections.abc import Callable
from typing import Any

from oscar_kv.attention.cpu.arguments import BLOCK, CODES, PITCH, STRIP, TILE
from oscar_kv.attention.cpu.arithmetic import fma, read_floats, sums
from oscar_kv.attention.cpu.language import LANES, Memory, Record, Value, Variable, function, loop, spread, when

_LINE = 64  # bytes that a prefetch brings


def for_block(kernel: Callable[..., None], queries: Value, *arguments: Any) -> None:
    """Call `kernel` specialized for 1, 2 or BLOCK queries. Three would be no faster than four."""
    for width, fits in ((1, queries.equals(1)), (2, queries.equals(2)), (BLOCK, queries > 2)):
        with when(fits):
            kernel(width, *arguments)


def _reader(format: int, side: Record, chunk: Value) -> Callable[[Value], Value]:
    """Return a reader of one chunk of a vector. It masks codes but does not shift them; `Chunk.unit` undoes that."""
    if format != CODES:
        return lambda address: read_floats(format, address, chunk * LANES)
    offset, mask = side.chunks[chunk].offset, spread(side.chunks[chunk].mask)
    return lambda address: (Memory.at(address, "i8").vector(offset).to("i32") & mask).to("float")


@function
def gemm_qk(
    width: int, format: int, side: Record, tile: Memory, count: Value, first: Value, stop: Value,
    queries: Memory, into: Memory, ahead: Value, pace: Value,
) -> None:  # fmt: skip
    """into[query, token] = query·key over the chunks from `first` to `stop`.

    Meanwhile it prefetches `pace` bytes a token from the address `ahead` on.
    """
    tokens = 2 if width == BLOCK else 4
    for token in loop(0, count, tokens):
        for byte in loop(0, tokens * pace, _LINE):
            Memory.at(ahead + token * pace + byte, "i8").prefetch()
        addresses = [tile[token + index] for index in range(tokens)]
        totals = [[Variable(0.0, LANES) for _ in addresses] for _ in range(width)]
        for chunk in loop(first, stop):
            keys = list(map(_reader(format, side, chunk), addresses))
            for query, own in enumerate(totals):
                factor = (queries + query * PITCH).vector(chunk * LANES)
                for total, key in zip(own, keys, strict=True):
                    total.set(fma(factor, key, total))
        results = sums([total for own in totals for total in own])
        for query in range(width):
            into[token + query * TILE] = results.pick(range(query * tokens, (query + 1) * tokens))


@function
def gemm_pv(
    width: int, format: int, side: Record, tile: Memory, count: Value, first: Value, stop: Value,
    weights: Memory, shifts: Memory, into: Memory,
) -> None:  # fmt: skip
    """into[query] += Σ weights[query, token]·value + shifts[query], for the chunks from `first` to `stop`."""
    for pair in loop(first, stop, 2):
        readers = [_reader(format, side, pair + index) for index in range(2)]
        # A lone query has too few sums to keep the processor busy, so even and odd tokens get their own.
        ways = [[[Variable(0.0, LANES) for _ in readers] for _ in range(width)] for _ in range(2 if width == 1 else 1)]
        for token in loop(0, count, 2):
            for index in range(2):
                values = [read(tile[token + index]) for read in readers]
                _add_products(ways[index % len(ways)], weights + token + index, TILE, values)
        for index in range(2):
            unit = side.chunks[pair + index].unit if format == CODES else 1.0
            for query in range(width):
                total, *others = (way[query][index] for way in ways)
                at = into + query * PITCH + (pair + index) * LANES
                at[0] = at.vector() + fma(sum(others, total), unit, shifts[query])


@function
def multiply(vectors: Memory, matrix: Memory, size: Value, into: Memory) -> None:
    """into [BLOCK, PITCH] = vectors [BLOCK, PITCH] times a matrix [size, size]. A null matrix is the identity."""
    for column in loop(0, size, STRIP):
        places = [[column + (vector * PITCH + lane) for lane in range(0, STRIP, LANES)] for vector in range(BLOCK)]
        missing = matrix.address.equals(0)
        totals = [[Variable(vectors.vector(place)) for place in own] for own in places]
        with when(missing.equals(0)):
            for total in (total for own in totals for total in own):
                total.set(0.0)
            for channel in loop(0, size):
                strip = matrix + column * size + channel * STRIP
                (strip + 32 * STRIP).prefetch()
                _add_products(totals, vectors + channel, PITCH, [strip.vector(at) for at in range(0, STRIP, LANES)])
        for own, at in zip(totals, places, strict=True):
            for total, place in zip(own, at, strict=True):
                into[place] = total


def _add_products(totals: list[list[Variable]], factors: Memory, stride: int, vectors: list[Value]) -> None:
    for index, own in enumerate(totals):
        factor = spread(factors[index * stride])
        for total, vector in zip(own, vectors, strict=True):
            total.set(fma(factor, vector, total))
