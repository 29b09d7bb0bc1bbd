"""A measure of the time spent holding the GIL, with no clock in it."""

import sys
import threading
from itertools import count


def calls_in_all_threads(work):
    """Counts the calls that `work` makes, in this thread and in those that it starts."""
    calls = count()

    def note(frame, event, argument):
        if event in ("call", "c_call"):
            next(calls)

    threading.setprofile(note), sys.setprofile(note)
    try:
        work()
    finally:
        threading.setprofile(None), sys.setprofile(None)
    return next(calls)
