"""How the kernels find tokens in the pool, the windows and the step's tensors."""

from oscar_kv.attention.cpu.arguments import FLOAT32, FORMATS
from oscar_kv.attention.cpu.arithmetic import read_floats
from oscar_kv.attention.cpu.language import LANES, Memory, Record, Value, function, loop, select, when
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


def exact_bytes(step: Record, side: Record) -> Value:
    """The bytes of one vector in a window."""
    return side.size * select(step.kept.format.equals(FLOAT32), 4, 2)


def exact_address(step: Record, side: Record, request_slot: Value, position: Value) -> Value:
    window_pos = select(position < step.sink, position, step.sink + (position - step.sink) % step.ring)
    return step.windows + request_slot * step.window_stride + side.window + window_pos * exact_bytes(step, side)


def token_address(tokens: Record, token: Value, head: Value) -> Value:
    return tokens.address + token * tokens.token_stride + head * tokens.head_stride


@function
def read_token(tokens: Record, token: Value, head: Value, size: Value, into: Memory) -> None:
    address = token_address(tokens, token, head)
    for format in FORMATS.values():
        with when(tokens.format.equals(format)):
            for channel in loop(0, size, LANES):
                into[channel] = read_floats(format, address, channel)
