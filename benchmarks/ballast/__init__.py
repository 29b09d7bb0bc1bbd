"""A task that is all state, and the stopwatch that times its saves from inside the loop."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.marks import mark
from trainkeel.cluster import Peers
from trainkeel.run import manifest
from trainkeel.run.checkpoints import ArrayStore, Checkpoints

ARRAYS = 16
SAVE_EVERY = 4  # steps: the one after a save, one to recover, and two to compare with


class Ballast:
    """`size` bytes of float32, all of which each step changes. Needs train.log_every=1."""

    def __init__(self, size: int, run: str) -> None:
        self.length, self._run = size // 4 // ARRAYS, Path(run)
        self._steps: list[float] = []  # seconds
        self._began = time.time()

    def copy_to_host(self) -> list[Any]:
        raise NotImplementedError

    def host_stats(self) -> dict[str, Any]:
        """The loop calls this once a step has finished on the device, and before it saves."""
        self._steps.append(time.time() - self._began)
        done = len(self._steps) - 1
        if done and done % SAVE_EVERY == 0:
            self._report_save(done)
        self._began = time.time()
        return {}

    def _report_save(self, step: int) -> None:
        """The step after a save counts with it, since that step may be the one that copies."""
        blocked = self._steps[-1] - min(self._steps[-3:-1])
        folder = self._run / "checkpoints" / str(step)
        while not (folder / manifest.NAME).exists():
            time.sleep(0.005)
        committed = time.time()
        while len([*folder.parent.iterdir(), *self._run.glob(".pruned-*")]) > 1:
            time.sleep(0.005)  # so that deleting the last checkpoint doesn't slow the plain copy
        began = time.perf_counter()
        copies = self.copy_to_host()
        copy = time.perf_counter() - began
        assert len(copies) == ARRAYS, f"{len(copies)} arrays were copied"
        del copies
        mark("save", began=self._began, committed=committed, blocked=blocked, copy=copy)


def restore_verified(run: str, store: ArrayStore, state: Any) -> Any:
    """What a resume does."""
    checkpoints = Checkpoints(Path(run), store, Peers())
    step, damaged = checkpoints.latest_valid()
    assert step is not None, damaged
    return checkpoints.restore(step, state)


def time_restores(
    restores: dict[str, Callable[[Any, Path], Any]],
    blank: Callable[[], Any],
    total: Callable[[Any], float],
    run: str,
    pairs: int,
) -> None:
    """Each fills a blank state from the same files. One more pair comes first, as a warm-up."""
    folders = [path.parent for path in Path(run).glob(f"checkpoints/*/{manifest.NAME}")]
    folder, totals = max(folders, key=lambda path: int(path.name)) / "state", set()
    for pair in range(pairs + 1):
        for name in reversed(restores) if pair % 2 else restores:
            state = blank()
            began = time.perf_counter()
            state = restores[name](state, folder)
            mark(name, seconds=time.perf_counter() - began)
            totals.add(total(state))
    assert len(totals) == 1 and totals != {0}, f"the restored states add up to {totals}"
