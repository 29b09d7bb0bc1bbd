"""Running contenders, each on a terminal of its own, until they have shown enough."""

import json
import os
import pty
import select
import shlex
import signal
import subprocess
import sys
import termios
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import Self

import psutil

from benchmarks import ROOT
from benchmarks.marks import PATTERN, Mark
from benchmarks.trace import BenchmarkError, Trace

MOST_SECONDS = 600.0
SAMPLE_SECONDS = 0.01
TURN_SECONDS = 0.4  # a shorter turn would measure how soon caches refill


class Contender:
    """Python with `args`, in a process group that ends with the `with`."""

    def __init__(self, args: list[str], env: dict[str, str], within: Sequence[str] = ()) -> None:
        self._terminal, theirs = pty.openpty()  # so that progress bars are drawn, as for a user
        termios.tcsetwinsize(theirs, (40, 120))
        self.trace = Trace(time.time())
        # In our own session, so that the kernel ends a paused group if we are killed.
        self.child = subprocess.Popen(
            [*within, sys.executable, *args], cwd=ROOT, env=env, process_group=0,
            stdin=subprocess.DEVNULL, stdout=theirs, stderr=theirs,
        )  # fmt: skip
        os.close(theirs)
        self._args, self._output, self._parsed = args, bytearray(), 0
        self._pauses: list[tuple[float, float]] = []  # the start and the end of each
        self._paused_at = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.child.returncode is None:
            self.send(signal.SIGKILL)
            self.child.wait()
        os.close(self._terminal)

    def send(self, number: signal.Signals) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.child.pid, number)

    def pause(self) -> None:
        self.send(signal.SIGSTOP)
        self._paused_at = time.time()

    def resume(self) -> None:
        self._pauses.append((self._paused_at, time.time()))
        self.send(signal.SIGCONT)

    def marks(self, sample_memory: bool = False) -> Iterator[Mark]:
        """Adds each to the trace, on a clock that stands still in pauses, until the output ends."""
        process, timeout = psutil.Process(self.child.pid), SAMPLE_SECONDS if sample_memory else 1.0
        while True:
            while match := PATTERN.search(self._output, self._parsed):
                mark, self._parsed = json.loads(match[1]), match.end()
                mark["time"] = self._less_pauses(mark["time"])
                self.trace.marks.append(mark)
                yield mark
            self._parsed = self._output.rfind(b"\n") + 1
            if (text := _read(self._terminal, timeout)) is None:
                return
            self._output += text
            if sample_memory:
                self.trace.memory.append((time.time(), _private_bytes(process)))
            if self._less_pauses(time.time()) > self.trace.began + MOST_SECONDS:
                raise self.error("took too long")

    def run_for(self, seconds: float) -> None:
        """Runs until the first logged row that is as much later, and pauses."""
        end = self._less_pauses(time.time()) + seconds
        if not any(mark["kind"] == "train" and mark["time"] >= end for mark in self.marks()):
            raise self.error(f"ended with {self.child.wait()}")
        self.pause()

    def error(self, problem: str) -> BenchmarkError:
        tail = PATTERN.sub(b"", self._output)[-3000:].decode(errors="replace")
        return BenchmarkError(f"{shlex.join(self._args)} {problem}:\n{tail}")

    def _less_pauses(self, moment: float) -> float:
        return moment - sum(end - start for start, end in self._pauses if end <= moment)


def launch(
    args: list[str],
    env: dict[str, str],
    enough: Callable[[Trace], bool] | None = None,
    stop: signal.Signals = signal.SIGKILL,
    sample_memory: bool = False,
    within: Sequence[str] = (),
) -> Trace:
    """Runs Python with `args`, sends `stop` once there is `enough`, and waits for the end."""
    stopped = False
    with Contender(args, env, within) as contender:
        for _ in contender.marks(sample_memory):
            if enough and not stopped and (stopped := enough(contender.trace)):
                contender.send(stop)
        code = contender.child.wait()
    if not (stopped if enough else code == 0):
        raise contender.error(f"ended with {code}")
    return contender.trace


def take_turns(
    commands: list[tuple[list[str], dict[str, str]]], enough: Callable[[Trace], bool]
) -> list[Trace]:
    """Each starts alone. Then one runs while the others are paused, until all have `enough`."""
    with ExitStack() as stack:
        contenders = []
        for args, env in commands:
            contenders.append(stack.enter_context(Contender(args, env)))
            contenders[-1].run_for(0)
        while not all(enough(contender.trace) for contender in contenders):
            contender = min(contenders, key=lambda each: _seconds_in_training(each.trace))
            contender.resume()
            contender.run_for(TURN_SECONDS)
    return [contender.trace for contender in contenders]


def _seconds_in_training(trace: Trace) -> float:
    rows = trace.of("train")
    return rows[-1]["time"] - rows[0]["time"]


def _read(terminal: int, timeout: float) -> bytes | None:
    """None once every process that had the terminal has gone."""
    if not select.select([terminal], [], [], timeout)[0]:
        return b""
    try:
        return os.read(terminal, 65536) or None
    except OSError:
        return None


def _private_bytes(process: psutil.Process) -> int:
    """Resident memory less the pages of mapped files, which the kernel can drop."""
    try:
        memory = process.memory_info()
    except psutil.NoSuchProcess:
        return 0
    return memory.rss - getattr(memory, "shared", 0)
