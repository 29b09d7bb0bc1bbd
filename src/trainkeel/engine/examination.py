"""Looking into one step: its examples and their losses, its layers and its gradients."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from trainkeel.base import chance, tree
from trainkeel.base.arrays import widen
from trainkeel.cluster import merging
from trainkeel.data.batches import Item
from trainkeel.engine.trainer import Trainer


@dataclass
class Example:
    index: int
    origin: str | None = None  # its file or row, where the source knows
    bad_input: str | None = None  # the first of its fields that isn't finite
    loss: float | None = None

    def __str__(self) -> str:
        return f"example {self.index}" + (f" ({self.origin})" if self.origin else "")


def examples_of(trainer: Trainer, step: int) -> tuple[Item, list[Example]]:
    """This rank's rows of a step that is still to come, and all ranks' examples."""
    item, indices = trainer.feed.look_at(step, ahead=step - 1 - trainer.progress.step)
    fields = [(tree.dotted(path), a) for path, a in tree.leaves(item.batch) if _has_rows(a, item)]
    floats = [(name, widen(array)) for name, array in fields if array.dtype.kind not in "iub"]
    mine: list[Any] = [
        [index, next((name for name, a in floats if not np.isfinite(a[row]).all()), None)]
        for row, index in enumerate(indices)
    ]
    peers = trainer.runtime.peers
    found = peers.fold("a step's examples", mine if peers.data.counted else [], list.__add__)
    return item, [Example(index, trainer.feed.origin(index), bad) for index, bad in found]


def score(trainer: Trainer, item: Item, examples: list[Example], coupled_rows: bool) -> None:
    """Gives each example the loss that the task's `eval_step` finds for it alone."""
    runtime, peers = trainer.runtime, trainer.runtime.peers
    real = [int(item.batch["mask"].sum())] if peers.data.counted else []
    counts = peers.fold("rows of a batch", real, list.__add__)
    places = [(rank, row) for rank, count in enumerate(counts) for row in range(count)]
    coupled_rows |= not all(_has_rows(array, item) for _, array in tree.leaves(item.batch))
    with runtime.evaluating(trainer.flush()) as eval_step:
        for example, (rank, row) in zip(examples, places, strict=True):
            trainer.activity.enter("evaluation", trainer.activity.long_grace)
            chance.seed_for_step(trainer.config.seed, "evaluation", peers.data.rank)
            batch, index = item.batch, item.index
            if not coupled_rows:  # the others can then be left out, and aren't computed for nothing
                rows = [row if rank == peers.data.rank else 0] * runtime.devices
                batch, index = tree.map_leaves(partial(_take, rows), (batch, index))
                row = 0
            counted = (np.arange(len(batch["mask"])) == row) & (rank == peers.data.rank)
            stats = eval_step(
                batch | {"mask": counted.astype(np.float32)}, index, trainer.progress.step
            )
            losses = {name: stat for name, stat in stats.items() if name == "loss"}
            loss = merging.report(merging.gather([losses], peers)[0]).get("loss")
            example.loss = None if loss is None else float(loss)


def _has_rows(array: np.ndarray, item: Item) -> bool:
    return array.shape[:1] == item.batch["mask"].shape


def _take(rows: list[int], _path: Any, array: Any) -> Any:
    return array[rows]
