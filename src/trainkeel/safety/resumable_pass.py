"""The loop that goes once through a data set, saves its progress, and continues from it.

Saved progress serves only to continue an evaluation that was cut short, under the same code.
"""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from trainkeel.base import faults
from trainkeel.base.errors import Stopped
from trainkeel.cluster.activity import Activity
from trainkeel.cluster.collective import rank_zero_record
from trainkeel.cluster.peers import Peers
from trainkeel.run import user_code

log = logging.getLogger(__name__)

_waiting: ContextVar[list[Callable[[], None]] | None] = ContextVar("waiting", default=None)


@contextmanager
def one_evaluation() -> Iterator[None]:
    """Makes several passes one evaluation: if a later one is cut short, the finished ones keep."""
    actions: list[Callable[[], None]] = []
    token = _waiting.set(actions)
    try:
        yield
    finally:
        _waiting.reset(token)
    for action in actions:
        when_complete(action)


def when_complete(action: Callable[[], None]) -> None:
    """Calls `action` once the whole evaluation has ended well. Outside of one, that is now."""
    if (actions := _waiting.get()) is None:
        action()
    else:
        actions.append(action)


@dataclass
class EvalContext:
    """The watchdog's clock, stop flag and classes that an evaluator uses inside train.py."""

    activity: Activity = field(default_factory=Activity)
    should_stop: Callable[[], bool] = lambda: False  # must give the same answer on all ranks
    num_classes: int | None = None
    class_names: list[str] | None = None
    label_offset: Any = None  # what the reader has subtracted from numeric labels


class ResumablePass(ABC):
    """A subclass holds the position and the totals, and this class decides when to do what.

    All ranks call the same methods in the same order, except `load`, which runs on rank 0 alone.
    After `run`, the caller drops the saved progress, through `when_complete`.
    """

    most_unmerged = 32  # how many outputs may wait on the device
    keeps_progress = False  # whether `load`, `restore` and `save` are called

    def __init__(
        self, name: str, peers: Peers, context: EvalContext, save_every: int | None, timeout: float
    ) -> None:
        """`save_every` is in batches, and `timeout` is the seconds that reading one may take."""
        self.name, self.peers, self.context = name, peers, context
        self.save_every, self.timeout = save_every, timeout
        self.batches = 0  # counted so far, in earlier attempts too
        self._unmerged: list[Any] = []
        self._compiled = False
        user_code.sources()  # read now, in case they are edited while the pass runs

    @abstractmethod
    def read(self) -> Generator[Any, None, None]:
        """Yields the batches that are still to be counted, as many on each rank."""

    @abstractmethod
    def step(self, batch: Any) -> Iterable[Any]:
        """Runs the model on a batch, and returns one or more outputs without waiting for them."""

    @abstractmethod
    def merge(self, outputs: list[Any]) -> None:
        """Adds all ranks' outputs to the totals, in order."""

    @abstractmethod
    def save(self, progress: dict[str, Any]) -> None:
        """Stores `progress` together with the position and the totals."""

    @abstractmethod
    def load(self) -> dict[str, Any] | None:
        """Returns what `save` last stored, if anything."""

    @abstractmethod
    def restore(self, saved: dict[str, Any]) -> bool:
        """Takes up the saved position and totals, or returns False to start from the beginning."""

    def has_new_shape(self, batch: Any) -> bool:
        """Whether a batch after the first may make the step compile again."""
        return False

    def run(self) -> None:
        """Counts what is left. If asked to stop, it saves and raises `Stopped` on all ranks."""
        if self.keeps_progress and self._resume():
            return
        activity = self.context.activity
        with closing(self.read()) as batches:
            try:
                activity.enter("evaluation", self.timeout)
                for batch in batches:
                    self.count(batch)
                    if self.context.should_stop():
                        raise Stopped
                    if self.save_every and self.batches % self.save_every == 0:
                        self._checkpoint(finished=False)
                    activity.enter("evaluation", self.timeout)
            except Stopped:  # `read` may raise it too, while it waits for data
                self._checkpoint(finished=False)
                raise
        activity.enter("evaluation")
        self._checkpoint(finished=True)

    def count(self, batch: Any) -> None:
        activity, compiles = self.context.activity, not self._compiled or self.has_new_shape(batch)
        activity.enter("evaluation", activity.long_grace if compiles else 0.0)
        faults.trip("evaluation", self.batches + 1)
        self._unmerged += self.step(batch)
        self.batches, self._compiled = self.batches + 1, True
        # Merging waits for the device, so a compilation ends while the watchdog allows for it.
        if compiles or len(self._unmerged) >= self.most_unmerged:
            self._flush()

    def _flush(self) -> None:
        self.merge(self._unmerged)
        self._unmerged = []

    def _checkpoint(self, finished: bool) -> None:
        self._flush()
        if self.keeps_progress:
            code = user_code.checksums()
            self.save({"batches": self.batches, "finished": finished, "code": code})

    def _load_if_same_code(self) -> dict[str, Any] | None:
        if (saved := self.load()) is None or "code" not in saved:
            return None
        if changed := user_code.changed_since(saved["code"]):
            log.info(f"{min(changed)} has changed, so the evaluation of {self.name} starts again.")
            return None
        return saved

    def _resume(self) -> bool:
        """Takes up any saved progress, and returns whether that pass had finished."""
        label = f"reading the progress of {self.name}"
        own = {"position": self.peers.data.rank}
        saved = rank_zero_record(self.peers, label, self._load_if_same_code, own)
        if saved is None or not self.restore(saved):
            return False
        self.batches = saved["batches"]
        if saved["finished"]:
            log.info(f"Continuing an evaluation that had finished {self.name}.")
        else:
            log.info(f"Continuing the evaluation of {self.name} after batch {self.batches}.")
        return saved["finished"]
