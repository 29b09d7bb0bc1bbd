"""Where a run first differs from its reference, and why that is likely to be."""

import math
from collections import Counter

from trainkeel.base.errors import BAD_INPUT
from trainkeel.base.files import checksum
from trainkeel.drill.runs import Failed, Run
from trainkeel.run import compare

SOURCE = (
    "The data source probably keeps state between reads, or makes a generator with no seed at each "
    "read. Derive an example from its index, or draw from a generator that the source keeps."
)
UNSEEDED_INIT = (
    "The first state doesn't follow from the seed: the model or the task's init probably draws "
    "from a generator with no seed, such as default_rng(). Use the rng that init is given."
)
UNSEEDED_STEP = (
    "The same state and batch gave another result, with no resume. The step probably draws from "
    "a generator with no seed: use the rng that it is given. On a GPU, set "
    "train.deterministic=true."
)
OUTSIDE = (
    "The task or a hook keeps state outside the checkpoint, such as a global variable or a large "
    "array. Put it in the state that the task's init returns, or in the hook's state_dict."
)
NOT_RESTORED = (
    "The checkpoint didn't bring back what was saved. Check that load_state_dict undoes "
    "state_dict, and that a value which isn't sharded is the same on all ranks: one copy is kept."
)
EVALUATION = (
    "The weights are the same, so the eval source or eval_step probably has a generator of its "
    "own, or reads state that isn't in the model."
)
DIVISION = (
    "An example's result depends on its rank or its neighbours. Check that every stat in eval_step "
    "is weighted by batch['mask'], and uses no random numbers and no mean over the batch."
)
BY_RANK = (
    "Despite train.slices, something depends on the number of ranks. Look for a hook or a step "
    "that sums over shards, calls a collective itself, or reads its rank."
)
ROUNDING = {"fp32": 1e-4, "bf16": 2e-2}  # relative, for a batch that is divided in another way


def check_attempt(run: Run, reference: Run, from_step: int) -> None:
    """The latest attempt started at `from_step`, and as far as it got, equals the reference."""
    attempt = run.attempts[-1]
    if (started := run.from_step()) is None:
        if attempt.code == BAD_INPUT:  # as when the witness refuses the resume
            what, cause = [*attempt.refusal().splitlines(), ""][:2]
            raise Failed(what.removesuffix("."), cause)
        raise Failed("the run couldn't be continued", attempt.last_output())
    if started != from_step:
        raise Failed(f"it started from step {started}, not {from_step}", attempt.last_output())
    cause = OUTSIDE if from_step else UNSEEDED_STEP
    seen, wanted = attempt.trace(), reference.attempts[0].trace()
    if found := compare.first_in_batches(seen, wanted):  # first, as no state decides a batch
        raise Failed(f"step {found.step}: {found.what}", SOURCE)
    if found := compare.first_in_states(seen, wanted):
        step, what = found
        if step == from_step:
            when, cause = ("restored", NOT_RESTORED) if step else ("first", UNSEEDED_INIT)
            raise Failed(f"step {step}: in the {when} state, {what}", cause)
        resumed = f", after resuming from {from_step}" if from_step else ""
        raise Failed(f"step {step}{resumed}: {what}, from the same batch", cause)
    check_curves(run, reference, cause)


def check_curves(run: Run, reference: Run, cause: str) -> None:
    if found := compare.first_in_curves(*(compare.read_curves(r.path) for r in (run, reference))):
        cause = EVALUATION if found.what.startswith("eval/") else cause
        raise Failed(f"step {found.step}: {found.what}", cause)


def check_end(run: Run, reference: Run) -> None:
    """What the finished run leaves is the same, bit for bit."""
    seen, wanted = (Counter(key for key, _ in r.curves()) for r in (run, reference))
    for step, key in sorted((seen - wanted) + (wanted - seen)):
        raise Failed(f"step {step}: metrics.jsonl has {key} {seen[step, key]} times")
    for file in sorted(reference.path.glob("*.safetensors")):
        twin = run.path / file.name
        if not twin.exists() or checksum(twin) != checksum(file):
            raise Failed(f"{file.name} differs")
    for key in ("status", "step", "metrics", "best", "final"):
        if (value := run.result().get(key)) != reference.result().get(key):
            raise Failed(f"result.json has {key} {value}, not {reference.result().get(key)}")


def check_same_examples(run: Run, reference: Run) -> None:
    """Each batch has the reference's examples, however the ranks divided it."""
    seen, wanted = run.attempts[-1].trace(), reference.attempts[0].trace()
    if not seen:
        raise Failed("the run left no trace of its batches")
    for step in list(seen)[1:]:
        # A rank that collates its own rows pads them in its own way, so those can't be compared.
        first, *others = (line["shapes"] for line in (*seen[step], *wanted[step]))
        names = [k for k in first if all(shapes.get(k) == first[k] for shapes in others)]
        rows, expected = (
            Counter(zip(*map(compare.global_rows(t[step]).__getitem__, names), strict=True))
            for t in (seen, wanted)
        )
        if rows != expected:
            raise Failed(
                f"step {step}: {(expected - rows).total()} of the batch's {expected.total()} "
                "examples are missing or changed",
                f"An example depends on the rank that reads it. {SOURCE}",
            )


def check_same_evaluation(run: Run, reference: Run, step: int) -> None:
    seen = dict(run.curves())
    for (at, key), wanted in reference.curves():
        value = seen.get((at, key))
        if at == step and key.startswith("eval/") and not is_close(value, wanted, run):
            found = f"step {step}: the same weights give {key} {value}, not {wanted}"
            raise Failed(found, DIVISION)


def is_close(value: object, wanted: object, run: Run) -> bool:
    if not (isinstance(value, float) and isinstance(wanted, float)):
        return value == wanted
    rounding = ROUNDING[run.plan.job.config["train"]["precision"]]
    return math.isclose(value, wanted, rel_tol=rounding, abs_tol=rounding / 100)
