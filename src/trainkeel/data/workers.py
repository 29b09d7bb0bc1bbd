"""Reading a slow source in other processes.

Each worker builds the data from its config, so nothing is pickled and nothing is forked. It reads
whole batches just as the rank itself would, so their number changes no result.
"""

import importlib
import logging
import os
import queue
import signal
import socket
import subprocess
import sys
import threading
import traceback
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from trainkeel.base import chance, wire
from trainkeel.base.errors import RunError, describe
from trainkeel.base.secrecy import filter_output
from trainkeel.config.build import build
from trainkeel.data.fields import Fields
from trainkeel.data.fingerprint import identify
from trainkeel.data.libraries import adapt
from trainkeel.data.probing import probed
from trainkeel.data.reading import Request, read_fields
from trainkeel.data.source import Wrapper

log = logging.getLogger(__name__)

# A terminal and Slurm send these to every process, and the rank may still need its batches.
_LEFT_TO_THE_RANK = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu", "OMP_NUM_THREADS": "1"}
_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from trainkeel.data.workers import serve; serve(int(sys.argv[1]))"
)


class Recipe(NamedTuple):
    """All that a worker needs to build the same data as its rank."""

    node: dict[str, Any]
    offered: dict[str, Any]  # arguments for a builder that has them
    keep_dtypes: list[str]
    seed: int
    draws_from_torch: bool
    label: Any  # for the seeds of the sources' own generators

    def build(self) -> dict[str, Any]:
        if self.draws_from_torch:  # as random_split does. It must be imported to be seeded
            importlib.import_module("torch")
        chance.seed_for_building(self.seed, "data")
        return adapt(build("data", self.node, **self.offered), self.keep_dtypes).sets


class Workers:
    """They start at the first read, and end when this process does, however it ends."""

    def __init__(self, count: int, recipe: Recipe) -> None:
        self.count, self._recipe = count, wire.encode(recipe)
        self._requests: queue.SimpleQueue[tuple[Any, Future]] = queue.SimpleQueue()
        self._processes: list[subprocess.Popen] = []
        self._starting = threading.Lock()

    def submit(self, request: Any) -> Future:
        with self._starting:
            while len(self._processes) < self.count:
                self._start()
        future: Future = Future()
        self._requests.put((request, future))
        return future

    def kill(self) -> None:
        for process in self._processes:
            process.kill()

    def _start(self) -> None:
        ours, theirs = socket.socketpair()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _LEFT_TO_THE_RANK)  # the worker inherits it
        try:
            process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, str(theirs.fileno()), *sys.path],
                env=os.environ | _ENVIRONMENT,
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            theirs.close()
        self._processes.append(process)
        args = (process, Connection(ours.detach()))
        threading.Thread(target=self._attend, args=args, name="data worker", daemon=True).start()

    def _attend(self, process: subprocess.Popen, line: Connection) -> None:
        unsent = [self._recipe]
        while True:
            request, future = self._requests.get()
            if not future.set_running_or_notify_cancel():
                continue
            try:
                while unsent:
                    line.send_bytes(unsent.pop())
                future.set_result(_ask(process, line, request))
            except (EOFError, OSError):
                future.set_exception(_death(process))
            except Exception as error:
                future.set_exception(error)


class InWorkers(Wrapper):
    """A source whose batches the workers read."""

    def __init__(self, source: Any, name: str, workers: Workers) -> None:
        self._source, self._name, self._workers = source, name, workers

    def __getattr__(self, name: str) -> Any:
        if name == "host_stats":  # this copy does no reading, so its figures would mislead
            raise AttributeError(name)
        return getattr(self._source, name)

    def read_in_workers(self, requests: Iterable[Request]) -> Iterator[tuple[Request, Fields]]:
        identity, waiting = identify(self._source), deque[tuple[Request, Future]]()
        try:
            for request in requests:
                message = [self._name, identity, request.indices, request.seeds]
                waiting.append((request, self._workers.submit(message)))
                if len(waiting) >= 2 * self._workers.count:
                    oldest, future = waiting.popleft()
                    yield oldest, future.result()
            while waiting:
                oldest, future = waiting.popleft()
                yield oldest, future.result()
        finally:
            for _, future in waiting:
                future.cancel()


def _ask(process: subprocess.Popen, line: Connection, request: Any) -> Fields:
    line.send_bytes(wire.encode(request))
    while not line.poll(1.0):
        if process.poll() is not None:  # a child of its own may hold the line open
            raise EOFError
    fields, problem, trace = wire.decode(line.recv_bytes())
    if problem:
        log.debug(f"In data worker {process.pid}:\n{trace}")
        raise RunError(problem)
    return fields


def _death(process: subprocess.Popen) -> RunError:
    try:
        code = process.wait(5.0)
    except subprocess.TimeoutExpired:
        return RunError(f"a data worker (pid {process.pid}) closed its connection")
    how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
    return RunError(f"a data worker (pid {process.pid}) {how}. Try data.workers=0 to see why")


def serve(descriptor: int) -> None:
    """A worker's whole life."""
    filter_output()
    line, inbox = Connection(descriptor), queue.SimpleQueue[bytes]()

    def listen() -> None:
        try:
            while True:
                inbox.put(line.recv_bytes())
        finally:
            os._exit(0)  # the rank has gone, perhaps in the middle of a read

    threading.Thread(target=listen, daemon=True).start()
    logging.getLogger("trainkeel").setLevel(logging.ERROR)  # the rank has said it all already
    recipe = Recipe(*wire.decode(inbox.get()))
    sets: dict[str, Any] = {}
    opened: dict[str, Any] = {}
    while True:
        name, identity, indices, seeds = wire.decode(inbox.get())
        try:
            sets = sets or recipe.build()
            if name not in opened:
                if identify(sets[name]) != identity:
                    raise RunError(
                        f"a data worker built another {name} set than its rank did. Either the "
                        "files changed, or the set is built at random: give it a fixed seed"
                    )
                opened[name] = probed(sets[name], False, name, recipe.label)
            answer = wire.encode([read_fields(opened[name], indices, seeds), None, None])
        except Exception as error:
            answer = wire.encode([None, describe(error), traceback.format_exc()])
        line.send_bytes(answer)
