"""Whether a task's loss compares the rows of a batch, so that microbatches would change it."""

import json
import math
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from trainkeel.base import chance
from trainkeel.base.errors import FINISHED
from trainkeel.base.files import write_json
from trainkeel.cluster import merging
from trainkeel.data.fields import map_arrays
from trainkeel.data.source import Batch
from trainkeel.drill.compare import ROUNDING
from trainkeel.drill.plan import Plan
from trainkeel.drill.runs import Runs
from trainkeel.drill.verdict import Failed, Skipped

FOUND = "rows.json"
COUPLED = (
    "The loss compares the rows of a batch, as a contrastive loss or mixup does, so microbatches "
    "would change what is trained. Set coupled_rows = True on the task: it then gets whole "
    "batches, under train.microbatches=auto too."
)


def check_rows(runs: Runs, plan: Plan) -> str:
    if plan.has_own_evaluators:
        raise Skipped("a Kauldron config has no microbatches")
    config: dict[str, Any] = plan.job.config | {
        "hooks": {"drill": {"_target_": f"{__name__}.Probe"}}
    }
    config["evaluator"] = config["evaluator"] | {"_target_": None}
    run = runs.new("rows", replace(plan, job=replace(plan.job, config=config)))
    run.train().expect(FINISHED)
    found = json.loads((run.path / FOUND).read_bytes())
    whole, halves = found["losses"] or (None, None)
    if whole is None or halves is None:
        raise Skipped("the task computes no loss in evaluation mode")
    rounding = ROUNDING[config["train"]["precision"]]
    coupled = not math.isclose(whole, halves, rel_tol=rounding, abs_tol=rounding / 100)
    if coupled and not found["declared"]:
        raise Failed(f"a batch's loss is {whole:.5g}, and that of its halves {halves:.5g}", COUPLED)
    run.discard()
    return "the task declares coupled rows" if found["declared"] else "each row's loss is its own"


class Probe:
    """A hook that measures the loss in evaluation mode, where dropout and batch norm are still."""

    def on_start(self, run: Any) -> None:
        self._item = next(run._trainer.feed.items(range(1, 2)))

    def on_finish(self, run: Any) -> None:
        runtime, task, whole = run._trainer.runtime, run.task, self._item.batch
        if hasattr(task, "loss") and hasattr(task, "metrics"):
            task.metrics = task.loss  # of a LossTask, the training loss is the one that matters
        losses = None
        # A loss may work only in training, as one that takes gradients itself does.
        with runtime.evaluating(run.state) as eval_step, suppress(Exception):

            def loss(batch: Batch) -> Any:
                chance.seed_for_building("rows")
                return merging.gather([eval_step(batch, self._item.index)], runtime.peers)[0][
                    "loss"
                ]

            halves = loss(_half(whole, 0)).merge(loss(_half(whole, 1)))
            losses = loss(whole).compute(), halves.compute()
        if run.rank == 0:
            declared = bool(getattr(task, "coupled_rows", False))
            write_json(run.path / FOUND, {"losses": losses, "declared": declared})


def _half(batch: Batch, parity: int) -> Batch:
    """Every other row, padded with copies. The shapes stay, so random numbers fall as before."""
    rows = np.arange(len(batch["mask"]))
    kept = rows % 2 == parity
    copied = np.where(kept, rows, np.minimum(rows ^ 1, len(rows) - 1))
    half = map_arrays(lambda _, a: a[copied] if a.shape[:1] == rows.shape else a, batch)
    return half | {"mask": batch["mask"] * kept}
