"""The two kernels. Every thread of PyTorch's pool calls one, and takes tasks until none is left."""

from collections.abc import Iterator

from oscar_kv.attention.cpu.arguments import Step
from oscar_kv.attention.cpu.decode import attend_piece, merge_pieces
from oscar_kv.attention.cpu.language import Record, Value, Variable, as_long_as, program, when
from oscar_kv.attention.cpu.write import write_tokens


def attend(begin: Value, end: Value, step: Record) -> None:
    for task in _tasks(step):
        attend_piece(step, task)


def finish(begin: Value, end: Value, step: Record) -> None:
    """The write comes after `attend`, because it overwrites the ring."""
    for task in _tasks(step):
        with when(task < step.write_tasks):
            write_tokens(step, task)
        with when(task >= step.write_tasks):
            merge_pieces(step, task - step.write_tasks)


def _tasks(step: Record) -> Iterator[Value]:
    task = Variable(step.next_task.take_number())
    with as_long_as(lambda: task < step.tasks):
        yield task.read()
        task.set(step.next_task.take_number())


def source() -> str:
    """The arguments are those of `torch_parallel_for`'s callback. Its even split of the tasks goes unused."""
    return program([attend, finish], Value("i64", 1, ""), Value("i64", 1, ""), Record(Step, ""))
