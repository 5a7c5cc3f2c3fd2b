"""A limit on PyTorch's threads that leaves no trace."""

import contextlib
from collections.abc import Iterator

import torch
from threadpoolctl import threadpool_limits


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """For thousands of operations on small matrices. Threads meet after each, which takes minutes on a busy host.

    `torch.set_num_threads` would have lasting effects on the caller's process, even once the number is restored.
    """
    torch.get_num_threads()  # its first call in a thread sets OpenMP's number, which would lift the limit
    with threadpool_limits(1):
        yield
