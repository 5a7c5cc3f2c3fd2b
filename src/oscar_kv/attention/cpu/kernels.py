"""The three kernels. Every thread of PyTorch's pool calls one, and takes tasks until none is left."""

from collections.abc import Iterator

from oscar_kv.attention.cpu.arguments import Step
from oscar_kv.attention.cpu.decode import attend_split, combine_splits
from oscar_kv.attention.cpu.language import Record, Value, Variable, as_long_as, program, when
from oscar_kv.attention.cpu.write import write_codes, write_windows


def encode(begin: Value, end: Value, step: Record) -> None:
    """Write codes and sinks. This runs first, as one request may read the pages that another writes."""
    for task in _tasks(step):
        write_codes(step, task)
        write_windows(step, task, True)


def attend(begin: Value, end: Value, step: Record) -> None:
    for task in _tasks(step):
        attend_split(step, task)


def finish(begin: Value, end: Value, step: Record) -> None:
    """Write the rings and combine the splits. This runs last, as it overwrites the ring that `attend` reads."""
    for task in _tasks(step):
        with when(task < step.write_tasks):
            write_windows(step, task, False)
        with when(task >= step.write_tasks):
            combine_splits(step, task - step.write_tasks)


ENTRIES = encode, attend, finish


def _tasks(step: Record) -> Iterator[Value]:
    task = Variable(step.next_task.take_number())
    with as_long_as(lambda: task < step.tasks):
        yield task.read()
        task.set(step.next_task.take_number())


def source() -> str:
    """The kernels' LLVM IR. Each is a `torch_parallel_for` callback that ignores its range and takes tasks itself."""
    return program(ENTRIES, Value("i64", 1, ""), Value("i64", 1, ""), Record(Step, ""))
