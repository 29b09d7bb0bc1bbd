"""Ending a rank's process, whatever threads and child processes the user's code has left."""

import multiprocessing
import os
import sys
import threading
import time
from contextlib import suppress
from typing import NoReturn

from trainkeel.cluster.watchdog import main_thread_modules

SECONDS_TO_LEAVE = 3.0  # for leftover threads and children, once the program has ended


def exit_now(code: int) -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    kill_children()
    os._exit(code)


def kill_children() -> None:
    for child in multiprocessing.active_children():
        child.kill()


def leftovers() -> set[object]:
    """What Python would wait for at its exit."""
    threads = [thread for thread in threading.enumerate() if not thread.daemon]
    return {*threads, *multiprocessing.active_children()}


def limit_exit(code: int, before: set[object]) -> None:
    """For a job in the caller's own process. `before` is what `leftovers` gave as it began."""
    ours = leftovers() - before

    def watch() -> None:
        while "__main__" in main_thread_modules():  # the program hasn't run its last line
            time.sleep(0.1)
        time.sleep(SECONDS_TO_LEAVE)
        while leftovers() & before - {threading.main_thread()}:  # the caller's own work
            time.sleep(0.1)
        if leftovers() & ours:
            exit_now(code)

    if ours:
        threading.Thread(target=watch, name="exit", daemon=True).start()
