"""Whether a task's loss compares the rows of a batch, so that microbatches would change it."""

import copy
import math
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from trainkeel.base.errors import FINISHED
from trainkeel.base.rng import seed_for_building
from trainkeel.base.tree import map_leaves
from trainkeel.data.source import Batch
from trainkeel.drill.compare import ROUNDING
from trainkeel.drill.plan import Plan
from trainkeel.drill.runs import Failed, Runs, Skipped
from trainkeel.engine import LiveRun
from trainkeel.stats import Loss, Max, Stats
from trainkeel.task import call_with_info

COUPLED = (
    "The loss compares the rows of a batch, as a contrastive loss or mixup does, so microbatches "
    "would change what is trained. Set coupled_rows = True on the task: it then gets whole "
    "batches, under train.microbatches=auto too."
)


def check_rows(runs: Runs, plan: Plan) -> str:
    if plan.has_own_evaluators:
        raise Skipped("a Kauldron config has no microbatches")
    config = copy.deepcopy(plan.job.config)
    config["hooks"] = {"drill": {"_target_": f"{__name__}.CompareHalves"}}
    config["train"] |= {"overfit": True, "monitor": "eval/loss"}  # so a training batch is evaluated
    config["evaluator"] |= {"_target_": "trainkeel.safety.Evaluator", "save_every": None}
    config["evaluator"]["batch_size"] = config["train"]["batch_size"]
    run = runs.new("rows", replace(plan, job=replace(plan.job, config=config)))
    run.train().expect(FINISHED)
    whole, halves, declared = map(
        run.result()["metrics"].get, ("eval/loss", "eval/halves", "eval/declared")
    )
    if halves is None:
        raise Skipped("the task computes no loss in evaluation mode")
    rounding = ROUNDING[config["train"]["precision"]]
    coupled = not math.isclose(whole, halves, rel_tol=rounding, abs_tol=rounding / 100)
    if coupled and not declared:
        raise Failed(f"a batch's loss is {whole:.5g}, and that of its halves {halves:.5g}", COUPLED)
    run.discard()
    return "the task declares coupled rows" if declared else "each row's loss is its own"


class CompareHalves:
    """A hook that measures the loss in evaluation mode, where dropout and batch norm are still."""

    def on_start(self, run: LiveRun) -> None:
        task, own = run.task, run.task.eval_step
        if hasattr(task, "loss") and hasattr(task, "metrics"):
            task.metrics = task.loss  # of a LossTask, the training loss is the one that matters

        def loss(model: Any, batch: Batch) -> Any:
            seed_for_building("rows")
            return call_with_info(own, model, batch)["loss"]

        def eval_step(model: Any, batch: Batch) -> Stats:
            # A loss may work only in training, as one that takes gradients itself does.
            with suppress(Exception):
                halves = [loss(model, _half(batch, parity)) for parity in (0, 1)]
                declared = Max(int(getattr(task, "coupled_rows", False)))
                return {"loss": loss(model, batch), "halves": halves, "declared": declared}
            return {"loss": Loss(0.0, 1.0)}

        task.eval_step = eval_step


def _half(batch: Batch, parity: int) -> Batch:
    """Every other row, padded with copies. The shapes stay, so random numbers fall as before."""
    mask, rows = batch["mask"], np.arange(len(batch["mask"]))
    kept = rows % 2 == parity
    copied = np.where(kept, rows, np.minimum(rows ^ 1, len(rows) - 1))
    half = map_leaves(lambda _, a: a[copied] if a.shape[:1] == rows.shape else a, batch)
    return half | {"mask": mask * getattr(mask, "new_tensor", np.float32)(kept)}
