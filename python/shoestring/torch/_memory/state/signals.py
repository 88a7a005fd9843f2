"""Delays or notes Python's signal handlers, which may run in the middle of any other code."""

import _signal  # type: ignore[import-not-found]
import signal
import sys
import threading
from collections.abc import Container, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FrameType
from typing import Any

ALL_SIGNALS = frozenset(map(int, signal.valid_signals()))


def signals_but_watchdog() -> frozenset[int]:
    """Gives all signals but an alarm that rings only once, which may be there to end a hang."""
    if hasattr(signal, "getitimer") and signal.getitimer(signal.ITIMER_REAL)[1] == 0:
        return ALL_SIGNALS - {signal.SIGALRM}
    return ALL_SIGNALS


@contextmanager
def intercept_signals(delayed: Container[int] = ()) -> Iterator[list[Any]]:
    """Gives a list that collects each handler that runs in the context.

    The handlers of the `delayed` signals run when the context ends. Python's own handler of Ctrl-C
    writes to nothing, and is left as it is.
    """
    handled: list[Any] = []
    pending: list[tuple[Any, int]] = []
    is_open = True

    def receive(handler: Any, number: int, frame: FrameType | None) -> None:
        if is_open and number in delayed:
            pending.append((handler, number))  # The frame would keep a stage's tensors alive.
        else:
            handled.append(handler)
            handler(number, frame)

    def close() -> None:
        nonlocal is_open
        is_open = False
        with ExitStack() as calls:  # Each runs, even if an earlier one raises.
            for handler, number in reversed(pending):
                calls.callback(handler, number, sys._getframe())

    with ExitStack() as stack:
        stack.callback(close)
        for number, handler in _python_handlers():
            stack.callback(_put_back, number, handler, receiver := partial(receive, handler))
            _signal.signal(number, receiver)
        yield handled


def _python_handlers() -> list[tuple[int, Any]]:
    """Gives each signal that has a Python handler, with that handler. Only the main thread has any.

    It reads them through `_signal`, since `signal.getsignal` is many times as slow.
    """
    if threading.current_thread() is not threading.main_thread():
        return []
    pairs = zip(ALL_SIGNALS, map(_signal.getsignal, ALL_SIGNALS), strict=True)
    return [
        pair for pair in pairs if callable(pair[1]) and pair[1] is not signal.default_int_handler
    ]


def _put_back(number: int, handler: Any, receiver: Any) -> None:
    if _signal.getsignal(number) is receiver:  # Otherwise the program has set a new handler.
        _signal.signal(number, handler)
