"""How the kernels find tokens in the pool, the windows and the step's tensors."""

from oscar_kv.attention.cpu.arguments import FORMATS
from oscar_kv.attention.cpu.arithmetic import read_floats
from oscar_kv.attention.cpu.language import LANES, Memory, Record, Value, Variable, function, loop, select, when
from oscar_kv.attention.spec import PAGE


def locate(step: Record, request_slot: Value, position: Value) -> tuple[Value, Value, Value]:
    """Return a position's page address, its offset in the page, and whether it is in the pool. If not, slot 0's."""
    block = position // step.page_size
    entry = step.block_table + (request_slot * step.table_request_stride + block * step.table_page_stride)
    slot = Memory("i32", entry.name)[0].to("i64") + position % step.page_size
    inside = (slot >= 0) & (slot < step.slots)
    with when(inside.equals(0)):
        step.out_of_range[0] = 1
    slot = select(inside, slot, 0)
    return step.pool + slot // PAGE * step.page_stride, slot % PAGE, inside


def locate_window(step: Record, request_slot: Value, position: Value) -> tuple[Value, Value, Value]:
    """Like `locate`, for the entry of the window buffer that holds a position."""
    place = select(position < step.sink, position, step.ring_start + (position - step.sink) % step.ring)
    entry, offset = Variable(request_slot), Variable(place)
    with when(step.window_page_size > 0):
        entry.set(step.window_pages[request_slot * step.pages_a_request + place // step.window_page_size].to("i64"))
        offset.set(place % step.window_page_size)
    inside = (entry >= 0) & (entry < step.entries)
    with when(inside.equals(0)):
        step.out_of_range[0] = 1
    return step.windows + select(inside, entry, 0) * step.window_stride, offset.read(), inside


def window_vector(side: Record, entry: Value, offset: Value) -> tuple[Value, Memory]:
    """The address of a vector in the windows, and at 8 bits its scale."""
    scale = Memory.at(entry + side.window_scales, "float") + offset * 2  # a key's and a value's alternate
    return entry + side.window + offset * side.vector_bytes, scale


def token_address(tokens: Record, token: Value, head: Value) -> Value:
    return tokens.address + token * tokens.token_stride + head * tokens.head_stride


@function
def read_token(tokens: Record, token: Value, head: Value, size: Value, into: Memory) -> None:
    address = token_address(tokens, token, head)
    for format in FORMATS.values():
        with when(tokens.format.equals(format)):
            for channel in loop(0, size, LANES):
                into[channel] = read_floats(format, address, channel)
