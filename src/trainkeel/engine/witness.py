"""The proof that a resume is exact: it makes the step that the run made after the checkpoint.

The process that saves a checkpoint notes beside it what it did next: that step's evaluations, and
digests of the next batch and of the next step's stats. A resume makes that step, and compares.
"""

import copy
import json
import logging
import math
import os
import platform
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash

from trainkeel.base import tree, wire
from trainkeel.base.arrays import is_array, to_numpy
from trainkeel.base.errors import NotFinite, Stopped, UsageError, listed
from trainkeel.base.rng import drawn_since, rng_states, seed_for_step
from trainkeel.base.secrecy import scrub
from trainkeel.cluster import merging
from trainkeel.cluster.collective import rank_zero_call
from trainkeel.cluster.peers import CollectiveError
from trainkeel.config.keys import flatten, has_role, is_under
from trainkeel.config.schema import FREE, MOVABLE, PER_MACHINE, UNNAMED
from trainkeel.data.batches import Item
from trainkeel.engine.evaluation import Scores, identity
from trainkeel.engine.hook_state import restore_gradients
from trainkeel.engine.runtime import Runtime
from trainkeel.run import user_code
from trainkeel.schedules import Constant
from trainkeel.stats import Mean

if TYPE_CHECKING:
    from trainkeel.engine.parts import Inputs
    from trainkeel.engine.trainer import Trainer

log = logging.getLogger(__name__)

SAMPLED_BYTES = 2**24  # of the model's smallest arrays, on which the update is measured
WHOLE_BYTES = 2**20  # the same with train.slices, where shards are gathered through the store
UPDATE_TOLERANCE = 0.01  # even a CPU's threads may add up a gradient in another order
LOSS_TOLERANCE = {"fp32": 2e-3, "gpu": 2e-2, "bf16": 5e-2}
_DATA_KEYS = ("data", "seed", "train.batch_size", "train.overfit")
# These may change on resume, and then change a step's rounding.
_SHARDING_KEYS = ("cluster.sharding", "cluster.shard_size")
_ROUNDING_KEYS = (
    *("backend", "train.compile", "train.remat"),
    *("train.deterministic", "train.check_nans", "train.on_non_finite", "train.data_on_device"),
)
_ROUNDING_VARIABLES = ("OMP_", "MKL_", "OPENBLAS_", "PJRT_", "XLA_", "ATEN_", "ONEDNN_", "DNNL_")

_CAUSES = {
    "data": (
        "The source probably keeps state that no checkpoint holds, such as a global counter, or "
        "its files have changed. Make each example follow from its index, or give a stream a "
        "state_dict that restores it fully."
    ),
    "step": (
        "The batch was the same. The task, a hook or the model probably keeps state that no "
        "checkpoint holds, such as a global variable, a closure or a large array on the "
        "task, or draws from a generator with no seed. Keep such things in the state that "
        "init returns, and return timings from host_stats."
    ),
}


@dataclass
class Record:
    """What a process did after a checkpoint, and under which settings."""

    conditions: dict[str, Any]
    code: dict[str, str] = field(default_factory=dict)
    evaluations: dict[str, Any] = field(default_factory=dict)  # by the name of their weights
    step: dict[str, Any] | None = None
    before_evaluation: bool = False  # a job that was stopped made the step without evaluating


class Witness:
    """Checks the record of the checkpoint that was restored, and makes one for each new one."""

    def __init__(self, trainer: "Trainer", config: dict[str, Any], inputs: "Inputs") -> None:
        self._trainer, checkpoints, step = trainer, trainer.checkpoints, trainer.progress.step
        # Under a constant schedule, the length of the run has no bearing on a step.
        sets, steps = (
            inputs.record["sets"],
            trainer.last_step if getattr(trainer.setup, "schedule", Constant).decays else 0,
        )
        self._conditions = _conditions(config, sets, steps, trainer.runtime, inputs.microbatches)
        self._modules, self._code = 0, dict[str, str]()
        self._saved = self._record = None
        if checkpoints and step:
            self._record = Record(self._conditions)
            self._saved = (fields := checkpoints.read_witness(step)) and Record(**fields)
        self._is_resuming = self._record is not None
        self.is_unchecked = bool(self._saved and self._saved.step)

    @property
    def is_open(self) -> bool:
        """Whether the latest step was saved, so that the next one is to be recorded."""
        return self._record is not None

    def open(self) -> None:
        self._saved, self._record = None, Record(self._conditions)

    def scores(self, name: str, evaluate: Callable[[], Scores]) -> Scores:
        """An evaluation that the run has already made at this step keeps its results."""
        saved, trainer, summaries = self._saved, self._trainer, {}
        same_sets = saved and saved.conditions["scores"] == self._conditions["scores"]
        known = saved.evaluations.get(name) if saved and same_sets else None
        if not (known and known["complete"]):
            before, scores = trainer.attributes.fingerprints(), evaluate()
            summaries = scores.summaries
            # It is made again for the sake of its pictures, or of what it writes to the task.
            complete = not summaries and before == trainer.attributes.fingerprints()
            complete = trainer.peers.fold("an evaluation's effects", complete, min)
            known = known or {
                "metrics": scores.metrics,
                "better": scores.better,
                "complete": complete,
            }
        if self._record:
            self._record.evaluations[name] = known
        return Scores(known["metrics"], known["better"], summaries)

    def step(self, item: Item) -> None:
        """Makes the step that follows a checkpoint, checks it and records it."""
        assert self._record
        self._record.step = self._observe(item)
        self.check(self._record)
        self.close()

    def close(self) -> None:
        if self._record:
            self._write(self._record)
        self._saved = self._record = None

    def check(self, seen: Record | None) -> None:
        """Refuses a resume that differs, or else begins the run. None means that the data ended."""
        trainer, seen = self._trainer, seen or self._record
        if not (self._is_resuming and seen):
            return
        self._is_resuming = self.is_unchecked = False
        trainer.activity.enter("start-up", trainer.activity.long_grace)  # so that it is a refusal
        mine = getattr(trainer.feed, "mismatch", None)  # a stream checks its own position
        mismatch = trainer.peers.fold("the stream's position", mine, lambda a, b: a or b)
        allowed, step = trainer.config.run.allow_changes, trainer.saved_step + 1
        compare = partial(_compare, self._saved or seen, seen, mismatch, step, allowed)
        accepted = rank_zero_call(trainer.peers, "checking the resume", compare)
        trainer.begin()
        if accepted and trainer.peers.rank == 0:
            log.warning(accepted)
            trainer.records.note_time(accepted_difference=accepted)
        trainer.activity.enter("step")

    def refuse_lost_objects(self, names: list[str]) -> None:
        """These have state in the checkpoint, and don't exist yet to be given it."""
        trainer = self._trainer
        if names and not _is_allowed("step", trainer.config.run.allow_changes):
            trainer.activity.enter("start-up", trainer.activity.long_grace)
            raise UsageError(
                f"The checkpoint has the state of {listed(names)}, which is made only during "
                "training. Make it in __init__ or on_start. To go on without that state, add "
                "'run.allow_changes=[step]'."
            )

    def note_before_leaving(self) -> None:
        """A job that is stopped makes one more step, of which only the record is kept."""
        trainer, record, progress = self._trainer, self._record, self._trainer.progress
        is_over = progress.step == trainer.last_step or trainer.stop_reason()
        if not (record and trainer.checkpoints) or self.is_unchecked or is_over:
            return
        if in_evaluation := progress.evaluation_owed or trainer.lr_scale_before_hooks is not None:
            unchanged = trainer.attributes.when_packed == trainer.attributes.fingerprints()
            if not trainer.peers.fold("an evaluation's effects", unchanged, min):
                return
        trainer.checkpoints.wait()
        before = copy.deepcopy(progress), trainer.feed.position
        if trainer.lr_scale_before_hooks is not None:  # no resume has a state from halfway through
            progress.lr_scale = trainer.lr_scale_before_hooks
            trainer.state = trainer.checkpoints.restore(progress.step, trainer.state)
        # The run has been saved, so whatever goes wrong in this step is left to the resume.
        trainer.verifier = None
        with suppress(
            Exception if trainer.peers.size == 1 else Stopped, NotFinite, CollectiveError
        ):
            if item := trainer.next_batch():
                record.before_evaluation = in_evaluation
                self.step(item)
        trainer.rewind(*before)

    def check_before_evaluation(self) -> None:
        """Where the stopped job made its step first, so does this one, and then takes it back."""
        trainer, saved, record = self._trainer, self._saved, self._record
        if not (saved and saved.before_evaluation and record and trainer.checkpoints):
            return
        if item := trainer.next_batch():
            before = copy.deepcopy(trainer.progress), trainer.feed.position
            put_attributes_back = trainer.attributes.snapshot()
            seen = replace(record, step=self._observe(copy.deepcopy(item)), before_evaluation=True)
            trainer.rewind(*before)
            trainer.put_back.append(item)
            trainer.state = trainer.checkpoints.restore(trainer.progress.step, trainer.state)
            put_attributes_back()
            restore_gradients(trainer)
            self.check(seen)
            self._write(seen)

    def _observe(self, item: Item) -> dict[str, Any]:
        """Makes the step, and describes it."""
        trainer, peers, runtime = self._trainer, self._trainer.peers, self._trainer.runtime
        rows = _digest_rows(item) if peers.data.counted else {}
        before = _sample(runtime.arrays.parameters(trainer.flush()), runtime)
        seed_for_step(trainer.config.seed, trainer.progress.step + 1, runtime.rng_rank)
        generators = rng_states()
        with trainer.attributes.watching_step() as changed:
            trainer.make_step(item)
        trainer.read_stats()
        weights, loss = runtime.arrays.parameters(trainer.state), trainer.latest_stats.get("loss")
        after = _sample(weights, runtime)
        kept = [k for k in after if k in before and before[k].shape == after[k].shape]
        squares = [np.square(after[k] - before[k]).sum(dtype=float) for k in kept]
        # Only then can the loss be compared with that of a batch which is divided in another way.
        independent = (
            runtime.had_independent_rows
            and not getattr(trainer.task, "coupled_rows", False)
            and not set(drawn_since(generators)) - {"torch"}
            and not changed
            and len(trainer.progress.hooks) <= 1
        )
        mine: list[Any] = [rows, independent]
        rows, independent = peers.fold("the witness", mine, _join_ranks)
        is_scalar = isinstance(loss, Mean) and np.size(loss.total) == 1 and np.all(loss.weight)
        return {
            "batch": {name: wire.digest(hashes) for name, hashes in rows.items()},
            "collated": item.own_shapes or item.index is None,
            "stats": {name: wire.digest(vars(stat)) for name, stat in trainer.latest_stats.items()},
            "loss": np.asarray(loss.compute()).item() if loss and is_scalar else None,
            "update": math.sqrt(sum(squares)),
            "weights": wire.digest(after) if runtime.slices else None,
            "narrow": any("16" in str(array.dtype) for array in weights.values()),
            "rows_independent": independent,
        }

    def _write(self, record: Record) -> None:
        if checkpoints := self._trainer.checkpoints:
            if self._modules != len(sys.modules):  # going through them takes as long as many steps
                self._modules, self._code = len(sys.modules), user_code.checksums()
            checkpoints.write_witness(self._trainer.saved_step, vars(record) | {"code": self._code})


def _conditions(
    config: dict[str, Any], sets: dict[str, Any], steps: int, runtime: Runtime, microbatches: int
) -> dict[str, Any]:
    """Digests of all that may rightly change a step: settings, and what decides its rounding."""
    keys, train = flatten(config), config["train"]
    keys = {key: value for key, value in keys.items() if key not in ("train.steps", "train.epochs")}
    ignored = FREE | MOVABLE | PER_MACHINE | UNNAMED
    shaping = {k: v for k, v in keys.items() if not (has_role(k, ignored) or k.startswith("run."))}
    on_gpu = not runtime.device_kind.startswith(("cpu", "TPU"))
    # JAX computes on the global batch, so its ranks matter only through the rows of padding.
    parts = runtime.peers.size * runtime.devices * microbatches
    rows = -(-train["batch_size"] // parts) * parts
    layout = [rows if runtime.global_batches else parts, microbatches, runtime.device_kind]
    model, cores = _processor()
    division = [runtime.peers.size, runtime.devices, cores, [keys.get(k) for k in _SHARDING_KEYS]]
    if runtime.slices:  # then the number of devices has no bearing on a step
        layout, division = [runtime.slices, "slices", runtime.device_kind], []
    machine = [
        {key: value for key, value in keys.items() if is_under(key, _ROUNDING_KEYS)},
        {k: v for k, v in os.environ.items() if k.startswith(_ROUNDING_VARIABLES)},
        [getattr(sys.modules.get(name), "__version__", 0) for name in ("numpy", "jax", "torch")],
        [layout, division, model],
    ]
    machines = runtime.peers.fold("the machines", [_digest(machine)], lambda a, b: sorted({*a, *b}))
    return {
        "data": _digest(
            [{k: v for k, v in shaping.items() if is_under(k, _DATA_KEYS)}, sets, train["epochs"]]
        ),
        "settings": _digest([shaping, sets, steps, train["epochs"], keys.get("train.skip_steps")]),
        "scores": _digest([identity(config), sets, config["evaluator"]["max_examples"]]),
        "layout": layout,
        "machine": _digest(machines),
        "repeats": train["deterministic"] or not on_gpu,
        "precision": "bf16" if train["precision"] == "bf16" else "gpu" if on_gpu else "fp32",
    }


def _compare(
    saved: Record, seen: Record, mismatch: str | None, step: int, allowed: list[str] | str
) -> str | None:
    """Refuses a difference that nothing explains. Returns one that is accepted, in words."""
    found = _difference(saved, seen) if saved.step else None
    if not (found or mismatch):
        was, now = ((record.step or {}).get("weights") for record in (saved, seen))
        if was and now and was != now:
            return (
                f"Step {step} rounds differently than it did, despite train.slices. The kind of "
                "device, the number of threads, a version or a setting isn't as it was."
            )
        return None
    part, what = found if found and not mismatch else ("data", "the data differs")
    key, settings = ("data.contents", "data") if part == "data" else ("step", "settings")
    what = f"Step {step} isn't the one that the run made after its checkpoint: {what}."
    evaluated = part == "step" and not saved.before_evaluation
    other_evaluations = evaluated and saved.evaluations.keys() != seen.evaluations.keys()
    if saved.conditions[settings] != seen.conditions[settings] or other_evaluations:
        return f"{what} That follows from the change of settings."
    if changed := user_code.changed_since(saved.code):
        return f"{what} That follows from the change to {listed(changed)}."
    if _is_allowed(key, allowed):
        return f"{what} run.allow_changes accepts that."
    raise UsageError(
        f"{what}\n{mismatch or _CAUSES[part]}\nTo continue with the difference, add "
        f"'run.allow_changes=[{key}]'."
    )


def _is_allowed(key: str, allowed: list[str] | str) -> bool:
    return is_under(key, [allowed] if isinstance(allowed, str) else allowed)


def _difference(saved: Record, seen: Record) -> tuple[str, str] | None:
    assert saved.step
    if not seen.step:
        return "data", "the data differs, since it has ended"
    was, now, conditions = saved.step, seen.step, (saved.conditions, seen.conditions)
    same = {key for key, value in saved.conditions.items() if seen.conditions.get(key) == value}
    fields = _unequal(was["batch"], now["batch"])
    if "layout" not in same and (was["collated"] or now["collated"]):
        fields = [name for name in fields if name == "(index)"]  # each rank pads in its own way
    if fields:
        return "data", f"the data differs, in the batch's {listed(fields)}"
    losses = f"The loss was {was['loss']}, and is {now['loss']}"
    if "machine" in same and all(each["repeats"] for each in conditions):
        if names := _unequal(was["stats"], now["stats"]):
            return "step", f"the step differs, in its {listed(names)}. {losses}"
        if not math.isclose(was["update"], now["update"], rel_tol=UPDATE_TOLERANCE):
            norms = f"whose norm was {was['update']:.4g} and is {now['update']:.4g}"
            return "step", f"the step differs, in its update of the weights, {norms}"
        if was.get("weights") != now["weights"]:
            return "step", "the step differs, in the last bits of the weights"
    elif "layout" in same or (was["rows_independent"] and now["rows_independent"]):
        kinds = ["bf16"] if was["narrow"] else [each["precision"] for each in conditions]
        limit = max(LOSS_TOLERANCE[kind] for kind in kinds)
        known = None not in (was["loss"], now["loss"])
        if known and not math.isclose(was["loss"], now["loss"], rel_tol=limit, abs_tol=limit / 10):
            return "step", f"the step differs by more than rounding. {losses}"
    return None


def _unequal(was: dict[str, str], now: dict[str, str]) -> list[str]:
    """Only names that both have: some stats are reported only in a step that is logged."""
    return [name for name in was if now.get(name, was[name]) != was[name]]


def _digest_rows(item: Item) -> dict[str, bytes]:
    """A hash of each real row, so that the batch compares equal however ranks divide it."""
    if "mask" not in item.batch and item.index is not None:  # the data is on the device
        return {}
    arrays = {tree.dotted(path): a for path, a in tree.leaves(item.batch) if is_array(a)}
    arrays = {name: a for name, a in arrays.items() if isinstance(a, np.ndarray) and a.ndim}
    if item.index is None:  # another framework's pipeline, whose batches have no mask
        return {name: _hash(array) for name, array in arrays.items()}
    real = arrays.pop("mask") > 0
    return {
        name: b"".join(map(_hash, array[real]))
        for name, array in (arrays | {"(index)": item.index}).items()
        if type(array) is np.ndarray and len(array) == len(real)
    }


def _hash(array: Any) -> bytes:
    return b"" if array.dtype.hasobject else xxhash.xxh3_64_digest(array.tobytes())


def _join_ranks(left: list[Any], right: list[Any]) -> list[Any]:
    rows = {name: left[0].get(name, b"") + right[0].get(name, b"") for name in left[0] | right[0]}
    return [rows, left[1] and right[1]]


def _sample(weights: Mapping[str, Any], runtime: Runtime) -> dict[str, np.ndarray]:
    """Copies the smallest floating-point arrays: whole with slices, and else this rank's shards."""
    sample, size, most = {}, 0, WHOLE_BYTES if runtime.slices else SAMPLED_BYTES
    for name, array in sorted(weights.items(), key=lambda pair: math.prod(pair[1].shape)):
        if "float" not in str(array.dtype) or getattr(array, "is_sparse", False):
            continue
        if (size := size + 4 * math.prod(array.shape)) > most:
            break
        if runtime.slices:
            array = merging.fetch(array, runtime.peers, name)
        elif hasattr(array, "addressable_data"):
            array = array.addressable_data(0)
        values = to_numpy(array.to_local() if hasattr(array, "to_local") else array)
        sample[name] = np.nan_to_num(values.astype(np.float32), copy=False, posinf=0, neginf=0)
    return sample


def _digest(value: Any) -> str:
    """Secrets are taken out first, since a short one could be found from its hash."""
    return wire.digest(scrub(json.dumps(value, sort_keys=True, default=str)))


def _processor() -> list[Any]:
    """Kernels are chosen by the processor's model, and divide their sums among its cores."""
    model = platform.machine()
    with suppress(OSError):
        first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
        model = str([line for line in first if line.startswith(("model", "flags", "Features"))])
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return [model, cores]
