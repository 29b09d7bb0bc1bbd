"""Keys that were given, and that the job would pass over."""

from collections.abc import Collection, Iterator
from typing import Any

from trainkeel.base.errors import UsageError
from trainkeel.config.keys import flatten, has_role, is_under, lookup
from trainkeel.config.schema import TRAINING


def overruled(config: dict[str, Any], given: Collection[str], launched: bool) -> Iterator[str]:
    """Warnings, not refusals, since a sweep may give a key to jobs that use it and others.

    `launched` says that the job is one rank of several that torchrun, srun or mpirun started.
    """
    values = flatten(config)
    evaluation = ["evaluator", "train.monitor", "train.monitor_mode"]
    for applies, keys, why in (
        (values["evaluator._target_"] is None, evaluation, "with evaluator=none"),
        (config["checkpointer"]["store"] is None, ["checkpointer"], "with checkpointer=none"),
        (values["train.epochs"], ["train.steps"], "unless you add train.epochs=null"),
        (values.get("data.eval_path"), ["data.eval_fraction"], "with data.eval_path"),
        (values.get("backend.config"), ["backend.steps_per_call"], "with backend.config"),
        (not values["run.remote"], ["run.remote_timeout"], "without run.remote"),
        (launched, ["cluster.restarts"], "under torchrun, srun or mpirun"),
    ):
        idle = [key for key in given if applies and is_under(key, keys) and values.get(key)]
        if idle:
            yield f"{', '.join(idle)} will have no effect {why}."


def refuse_training_keys(
    config: dict[str, Any], saved: dict[str, Any], given: dict[str, str]
) -> None:
    """For eval.py. Repeating what the run was trained with does no harm."""
    uses_vars = any("{vars" in value for value in given.values())
    for key in given:
        if lookup(config, key) == lookup(saved, key):
            continue
        if has_role(key, TRAINING):
            hint = " Did you mean evaluator.batch_size?" if key == "train.batch_size" else ""
            raise UsageError(f"{key} has no effect on an evaluation. Leave it out.{hint}")
        if is_under(key, ["vars"]) and lookup(saved, key) is not None and not uses_vars:
            raise UsageError(
                f"{key} has no effect here, since the run saved the values that it gave. "
                "Set the keys that use it."
            )
