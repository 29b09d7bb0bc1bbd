"""What this rank's main thread is doing, for the watchdog, error messages and time accounts."""

import mmap
import sys
import time
import traceback
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

_NOTE_BYTES = 256


class Activity:
    def __init__(self, long_grace: float = 0.0, note: Path | None = None) -> None:
        """`note` is a file kept current, from which the launcher learns where a killed rank was."""
        self.long_grace = long_grace  # for start-up and compilation
        self.phase = "start-up"
        self.step = 0
        self.grace = long_grace
        self.ticks = 0  # equal on ranks that have come equally far
        self.is_writing: Callable[[], bool] = lambda: False  # a checkpoint, in another thread
        self.microbatches: int | None = None  # of a step, if a lack of memory may raise them
        self.since = time.monotonic()
        self.seconds: dict[str, float] = defaultdict(float)
        self._note = None
        if note:
            note.write_bytes(b"0 start-up".ljust(_NOTE_BYTES))
            with note.open("r+b") as file:
                self._note = mmap.mmap(file.fileno(), _NOTE_BYTES)

    def enter(self, phase: str, grace: float = 0.0) -> None:
        """`grace` is how much longer than the stall timeout this may take."""
        now = time.monotonic()
        self.seconds[self.phase] += now - self.since
        self.since, self.phase, self.grace = now, phase, grace
        self.ticks += 1
        if self._note:
            self._note[:] = f"{self.step} {phase}".encode()[:_NOTE_BYTES].ljust(_NOTE_BYTES)


def at_a_prompt() -> bool:
    """Whether pdb, or a debugger like it, waits for a command in any thread."""
    stacks = map(traceback.walk_stack, sys._current_frames().values())
    names = (frame.f_code.co_name for stack in stacks for frame, _ in stack)
    return "bdb" in sys.modules and "interaction" in names


def read_note(note: Path) -> tuple[str, int]:
    """Returns the phase and the step."""
    text = note.read_text(errors="ignore").strip() if note.exists() else ""
    step, phase = (text or "0 start-up").split(" ", 1)
    return phase, int(step)
