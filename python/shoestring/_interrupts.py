"""Finishing a change of state that has begun, whenever Ctrl-C comes."""

from collections.abc import Callable

from shoestring import _core


def run_to_the_end(work: Callable[[], object]) -> None:
    """Starts `work` again if Ctrl-C stops it, and has that come a moment after it has ended.

    So `work` must give the same result however often it is begun.
    """
    was_pressed = False
    while True:
        try:
            work()
        except KeyboardInterrupt:
            was_pressed = True
        else:
            break
    if was_pressed:
        _core.postpone_ctrl_c()
