"""How a long command ends: by an interrupt, or at a gate."""

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any

import typer

GATE_FAILED, GATE_UNDECIDED = 3, 4  # 1 is an error and 2 a wrong command line


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """A scheduler's SIGTERM ends a run as Ctrl-C does: servers stop, and the report is written."""

    def interrupt(_: int, frame: Any) -> None:
        handler = signal.getsignal(signal.SIGINT)  # asyncio's, while requests run; none in a shell's background job
        (handler if callable(handler) else signal.default_int_handler)(signal.SIGINT, frame)

    def dropped(event: Any) -> None:
        """Python drops an interrupt that lands in a finalizer, so send it again."""
        if event.exc_type is KeyboardInterrupt:
            threading.Timer(0.01, signal.pthread_kill, (threading.get_ident(), signal.SIGTERM)).start()
        else:
            hook(event)

    before, hook, sys.unraisablehook = signal.signal(signal.SIGTERM, interrupt), sys.unraisablehook, dropped
    try:
        yield
    except KeyboardInterrupt:
        typer.echo("oscar-kv: Interrupted. The same command resumes.", err=True)
        raise typer.Exit(130) from None
    finally:
        signal.signal(signal.SIGTERM, before)
        sys.unraisablehook = hook
