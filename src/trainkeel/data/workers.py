"""Reading a slow source in other processes.

Each worker builds the data from its config, so nothing is pickled and nothing is forked. It reads
whole batches just as the rank itself would, so their number changes no result.
"""

import importlib
import logging
import os
import queue
import signal
import subprocess
import sys
import threading
import traceback
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from multiprocessing.connection import Connection, Pipe
from typing import Any, NamedTuple

from trainkeel.base import wire
from trainkeel.base.errors import RunError, describe
from trainkeel.base.rng import drawn_since, rng_states, seed_for_building
from trainkeel.base.secrecy import filter_output
from trainkeel.base.undo import after_job
from trainkeel.config.build import build
from trainkeel.config.keys import flatten
from trainkeel.data.fields import Fields
from trainkeel.data.inspection import adapt, probed
from trainkeel.data.reading import Request, read_fields
from trainkeel.data.source import Data, Wrapper, identify

log = logging.getLogger(__name__)

# A terminal and Slurm send these to every process, and the rank may still need its batches.
_BLOCKED_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu", "OMP_NUM_THREADS": "1"}
_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from trainkeel.data.workers import serve; serve(int(sys.argv[1]))"
)


class Recipe(NamedTuple):
    """All that a rank and its workers need to build the same data."""

    node: dict[str, Any]
    offered: dict[str, Any]  # arguments for a builder that has them
    keep_dtypes: list[str]
    seed: int
    draws_from_torch: bool = False  # as random_split does

    @property
    def seeds(self) -> list[Any]:
        """The seeds in the config, which must still count when a source's generators are seeded."""
        keys = sorted(flatten(self.node).items())
        return [(key, value) for key, value in keys if "seed" in key.rpartition(".")[2]]

    def build(self) -> tuple[Data, list[str]]:
        """Returns the data, and the global generators that building it drew from."""
        if self.draws_from_torch:  # it must be imported to be seeded
            importlib.import_module("torch")
        seed_for_building(self.seed, "data")
        before = rng_states()
        data = adapt(build("data", self.node, **self.offered), self.keep_dtypes)
        return data, drawn_since(before)


class Workers:
    """The worker processes. They start at the first read, and exit when this one does."""

    def __init__(self, count: int, recipe: Recipe) -> None:
        self.count, self._recipe = count, wire.encode(recipe)
        self._requests: queue.SimpleQueue[tuple[Any, Future] | None] = queue.SimpleQueue()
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
        ours, theirs = Pipe()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _BLOCKED_SIGNALS)  # the worker inherits it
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
        send = partial(self._send_requests, process, ours)
        threading.Thread(target=send, name="data worker", daemon=True).start()
        for undo in (process.wait, process.kill, partial(self._requests.put, None)):
            after_job(undo)

    def _send_requests(self, process: subprocess.Popen, pipe: Connection) -> None:
        unsent = [self._recipe]
        for request, future in iter(self._requests.get, None):
            if not future.set_running_or_notify_cancel():
                continue
            try:
                while unsent:
                    pipe.send_bytes(unsent.pop())
                future.set_result(_send_and_receive(process, pipe, request))
            except (EOFError, OSError):
                future.set_exception(_exit_error(process))
            except Exception as error:
                future.set_exception(error)


class InWorkers(Wrapper):
    """A source whose batches the workers read."""

    def __init__(self, source: Any, name: str, workers: Workers) -> None:
        self._source, self._name, self._workers = source, name, workers

    def __getattr__(self, name: str) -> Any:
        if name == "host_stats":  # this copy does no reading, so its figures would mislead
            raise AttributeError(name)
        return super().__getattr__(name)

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


def _send_and_receive(process: subprocess.Popen, pipe: Connection, request: Any) -> Fields:
    pipe.send_bytes(wire.encode(request))
    while not pipe.poll(1.0):
        if process.poll() is not None:  # a child of its own may hold the pipe open
            raise EOFError
    fields, problem, trace = wire.decode(pipe.recv_bytes())
    if problem:
        log.debug(f"In data worker {process.pid}:\n{trace}")
        raise RunError(problem)
    return fields


def _exit_error(process: subprocess.Popen) -> RunError:
    try:
        code = process.wait(5.0)
    except subprocess.TimeoutExpired:
        return RunError(f"a data worker (pid {process.pid}) closed its connection")
    how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
    return RunError(f"a data worker (pid {process.pid}) {how}. Try data.workers=0 to see why")


def serve(descriptor: int) -> None:
    """Runs in a worker, and answers its rank's requests until the rank exits."""
    filter_output()
    pipe, inbox = Connection(descriptor), queue.SimpleQueue[bytes]()

    def listen() -> None:
        try:
            while True:
                inbox.put(pipe.recv_bytes())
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
            sets = sets or recipe.build()[0].sets
            if name not in opened:
                if identify(sets[name]) != identity:
                    raise RunError(
                        f"a data worker built another {name} set than its rank did. Either the "
                        "files changed, or the set is built at random: give it a fixed seed"
                    )
                opened[name] = probed(sets[name], False, name, recipe.seeds)
            answer = wire.encode([read_fields(opened[name], indices, seeds), None, None])
        except Exception as error:
            answer = wire.encode([None, describe(error), traceback.format_exc()])
        pipe.send_bytes(answer)
