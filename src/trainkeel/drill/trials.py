"""The drill's trials. Each returns what it saw, or raises `Failed`."""

import copy
import json
import mmap
import os
import random
import re
import shutil
import signal
import statistics
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from trainkeel.base.errors import BAD_INPUT, FAILED, FINISHED, PREEMPTED, UsageError, did_you_mean
from trainkeel.base.faults import Fault
from trainkeel.base.rng import seed_for_building
from trainkeel.base.tree import map_leaves
from trainkeel.data.source import Batch
from trainkeel.drill import compare
from trainkeel.drill.runs import Attempt, Failed, Plan, Run, Runs, Skipped, Verdict, make_plan
from trainkeel.engine import LiveRun
from trainkeel.stats import Loss, Max, Stats
from trainkeel.task import call_with_info

CHAINED = ("sigterm", "kill-step", "kill-evaluation", "kill-save", "read", "damage")
TRIALS = ("repeat", *CHAINED, "frozen", "processes", "rows")
STEPS = 12
HEARTBEAT_TIMEOUT = 8  # seconds, while a rank is to be frozen
POLL_SECONDS = 0.005
COUPLED = (
    "The loss compares the rows of a batch, as a contrastive loss or mixup does, so microbatches "
    "would change what is trained. Set coupled_rows = True on the task: it then gets whole "
    "batches, under train.microbatches=auto too."
)
_DIVIDED_DATA = re.compile(
    "can't be divided anew|divides its data by process|has its own stream|ranks' streams"
    "|stream is empty on rank|doesn't divide train.slices"
)


def run_drill(
    overrides: Sequence[str] = (),
    *,
    trials: Sequence[str] = TRIALS,
    kills: int = 0,
    steps: int = STEPS,
    folder: Path | str | None = None,
    show: Callable[[Verdict], None] = lambda verdict: None,
) -> list[Verdict]:
    """Tries the config that train.py makes of `overrides`. Raises UsageError for a bad one.

    The runs go in a new folder inside `folder`, which is kept only after a failure. `show` gets
    each verdict as it is reached. Random kills are reported as the trial "kills".
    """
    for name in trials:
        if name not in TRIALS:
            raise UsageError(f"There is no trial {name}. {did_you_mean(name, TRIALS)}")
    if kills < 0 or steps < 1 or not (trials or kills):
        raise UsageError("Ask for at least one trial or kill, and at least one step.")
    scratch = Path(tempfile.mkdtemp(prefix="trainkeel-drill-", dir=folder)).absolute()
    verdicts: list[Verdict] = []
    try:
        plan = make_plan(overrides, steps, scratch)
        wanted = [name for name in TRIALS if name in trials] + (["kills"] if kills else [])
        for verdict in _verdicts(Runs(scratch), plan, wanted, kills):
            verdicts.append(verdict)
            show(verdict)
    finally:
        if all(verdict.status != "fail" for verdict in verdicts):
            shutil.rmtree(scratch, ignore_errors=True)
    return verdicts


def _verdicts(runs: Runs, plan: Plan, left: list[str], kills: int) -> Iterator[Verdict]:
    """A failure belongs to the first trial that is left, and the others go on in a new run."""
    single: dict[str, Callable[[Runs, Plan], str]] = {"kills": partial(_random_kills, kills=kills)}
    single |= {"repeat": _repeat, "frozen": _freeze_rank, "processes": _other_count, "rows": _rows}
    while left:
        try:
            if left[0] in single:
                verdicts = iter([Verdict(left[0], "pass", single[left[0]](runs, plan))])
            else:
                # A config file's own evaluators may run only at the end, after the other faults.
                chained = [trial for trial in left if trial in CHAINED]
                chained.sort(key=lambda name: plan.has_own_evaluators and name == "kill-evaluation")
                left[: len(chained)] = chained
                verdicts = _plant_faults(runs, plan, chained)
            for verdict in verdicts:
                left.remove(verdict.trial)
                yield verdict
        except Failed as failure:
            yield failure.verdict(trial := left.pop(0))
            if trial == "repeat":
                yield from (Verdict(other, "skip", "needs a run that repeats") for other in left)
                return


def _repeat(runs: Runs, plan: Plan) -> str:
    """A trace waits for each step. Without one, steps are queued or joined, as in a real run."""
    reference = runs.reference(plan)
    for traced in (True, False):
        run = runs.new("repeat", plan)
        run.traced = traced
        run.train().expect(FINISHED)
        compare.check_attempt(run, reference, from_step=0)
        compare.check_end(run, reference)
        run.discard()
    return f"three runs of {plan.steps} steps are the same"


def _plant_faults(runs: Runs, plan: Plan, trials: list[str]) -> Iterator[Verdict]:
    """The attempt that resumes from one fault meets the next, which takes half the launches."""
    reference = runs.reference(plan)
    if "kill-evaluation" in trials and not reference.evaluated():
        yield Verdict("kill-evaluation", "skip", "the run has no evaluation")
        return
    run, from_step = runs.new(trials[0], plan), 0
    passed: list[Verdict] = []  # the last trial, once the attempt after it has been checked
    for trial in trials:
        limits = {"heartbeat_timeout": HEARTBEAT_TIMEOUT} if trial == "frozen" else {}
        attempt = run.train(fault := _fault(trial, reference), **limits)
        compare.check_attempt(run, reference, from_step)
        if not attempt.fault_fired and attempt.code != FINISHED:
            raise Failed("the run failed on its own", attempt.last_output())
        yield from passed
        what, whole = _check_ending(run, attempt, fault), run.checkpoints()
        if trial == "damage" and whole:
            what = f"flipped a bit in checkpoint {whole[0]}"
            _flip_a_bit(run.path / "checkpoints" / str(whole.pop(0)))
        from_step = max(whole, default=0)
        if not from_step or (fault.point == "save" and from_step >= fault.at):
            raise Failed(f"{what}, and the committed checkpoints are {run.checkpoints()}")
        passed = [Verdict(trial, "pass", f"{what}; resumed from step {from_step}")]
    attempt = run.train()
    compare.check_attempt(run, reference, from_step)
    attempt.expect(FINISHED)
    compare.check_end(run, reference)
    run.discard()
    yield from passed


def _fault(trial: str, reference: Run) -> Fault:
    """A save begins once the last is committed, so a fault after the second leaves a checkpoint."""
    plan, examples = reference.plan, reference.result()["metrics"].get("eval/examples", 1)
    every, rank = plan.save_every, plan.processes - 1
    has_second = examples > plan.job.config["evaluator"]["batch_size"]
    batch = 2 if has_second and not plan.has_own_evaluators else 1
    return {
        "sigterm": Fault("SIGTERM", "step", 1, rank),
        "kill-step": Fault("SIGKILL", "step", 2 * every + 1, rank),
        "frozen": Fault("SIGSTOP", "step", 2 * every + 1, rank),
        "kill-evaluation": Fault("SIGKILL", "evaluation", batch, rank),
        "kill-save": Fault("SIGKILL", "save", 4 * every, rank),
        "read": Fault("raise", "read", 5 * every, rank),
        "damage": Fault("SIGKILL", "step", 5 * every + 1, rank),
    }[trial]


def _check_ending(run: Run, attempt: Attempt, fault: Fault) -> str:
    """Checks that the run ended as it promises to and said why, and describes the ending."""
    unit = "batch" if fault.point == "evaluation" else "step"
    if not attempt.fault_fired:
        raise Failed(f"the run never came to the {fault.point} fault at {unit} {fault.at}")
    result = run.result()
    if fault.action == "SIGTERM":
        attempt.expect(PREEMPTED)
        if result["status"] != "preempted" or result["step"] not in run.checkpoints():
            raise Failed(f"it stopped at step {result['step']} unsaved", attempt.last_output())
        return f"saved step {result['step']} and exited with {PREEMPTED}"
    attempt.expect(FAILED)
    error = result.get("error", {})
    told = {"SIGKILL": "SIGKILL", "SIGSTOP": "no heartbeat", "raise": "planted fault"}[fault.action]
    if error.get("rank") != fault.rank or told not in error["message"]:
        raise Failed(f"result.json doesn't name rank {fault.rank} and the cause: {error}")
    if fault.action == "SIGSTOP":
        return f"rank {fault.rank} froze in step {fault.at}, and the job ended and named it"
    if fault.action == "raise":
        return f"reading step {fault.at} failed, and the job ended and said so"
    return {
        "step": f"killed in step {fault.at}",
        "save": f"killed while saving step {fault.at}",
        "evaluation": f"killed in batch {fault.at} of an evaluation",
    }[fault.point]


def _flip_a_bit(checkpoint: Path) -> None:
    largest = max(filter(Path.is_file, checkpoint.glob("state/**/*")), key=os.path.getsize)
    with largest.open("r+b") as file, mmap.mmap(file.fileno(), 0) as content:
        content[len(content) // 2] ^= 1


def _shareable(runs: Runs, plan: Plan) -> Plan:
    """A machine that runs one process on an accelerator may have none for a second."""
    if plan.processes > 1:
        return plan
    first = runs.reference(plan).attempts[0].trace().get(0, [{}])[0]
    held = plan.job.config["train"].get("data_on_device", False)
    return replace(plan, on_cpu=first.get("device", "cpu") != "cpu", data_on_host=held)


def _another_count(plan: Plan) -> int:
    """Returns the next lower number of processes that the config allows, or else a higher one."""
    slices = plan.job.config["train"].get("slices")
    counts = [n for n in range(1, (slices or plan.processes + 1) + 1) if (slices or n) % n == 0]
    fewer = [count for count in counts if count < plan.processes]
    return fewer[-1] if fewer else [*counts, 2][1]


def _freeze_rank(runs: Runs, plan: Plan) -> str:
    if plan.processes == 1:
        plan = replace(_shareable(runs, plan), processes=_another_count(plan))
        try:
            runs.reference(plan)
        except UsageError as error:
            raise _refusal(f"in {plan.processes} processes: {error}") from None
    [verdict] = _plant_faults(runs, plan, ["frozen"])
    return verdict.detail


def _refusal(message: str) -> Exception:
    """Slices, or data that the ranks divide, may rule out a process count. Nothing else should."""
    if _DIVIDED_DATA.search(message):
        return Skipped(message)
    what, _, cause = message.partition("\n")  # as when the witness sees other examples
    return Failed(f"another process count was refused: {what.removesuffix('.')}", cause)


def _other_count(runs: Runs, plan: Plan) -> str:
    """Stops with an evaluation owed, so that the other count evaluates the very same weights."""
    plan = _shareable(runs, plan)
    reference, run = runs.reference(plan), runs.new("processes", plan)
    other = _another_count(plan)
    fault = Fault("SIGTERM", "evaluation" if reference.evaluated() else "step", 1)
    run.train(fault).expect(PREEMPTED)
    compare.check_attempt(run, reference, from_step=0)
    step = max(run.checkpoints(), default=0)
    shutil.rmtree(run.path / "evals", ignore_errors=True)  # or its progress would be reused
    attempt = run.train(processes=other)
    if attempt.code == BAD_INPUT:
        raise _refusal(attempt.refusal())
    attempt.expect(FINISHED)
    if not step or run.from_step() != step:
        raise Failed(f"it started from step {run.from_step()}, not {step}", attempt.last_output())
    if plan.job.config["train"].get("slices"):
        compare.check_curves(run, reference, compare.BY_RANK)
        compare.check_end(run, reference)
        run.discard()
        return f"went from {plan.processes} to {other} at step {step}: the same bits to the end"
    compare.check_same_examples(run, reference)
    compare.check_same_evaluation(run, reference, step)
    run.discard()
    same = "same examples, same evaluation" if reference.evaluated() else "same examples"
    return f"went from {plan.processes} to {other} at step {step}: {same}"


def _rows(runs: Runs, plan: Plan) -> str:
    if plan.has_own_evaluators:
        raise Skipped("a Kauldron config has no microbatches")
    config = copy.deepcopy(plan.job.config)
    config["hooks"] = {"drill": {"_target_": f"{__name__}.CompareHalves"}}
    config["train"] |= {"overfit": True, "monitor": "eval/loss"}  # so a training batch is evaluated
    config["evaluator"] |= {"_target_": "trainkeel.safety.Evaluator", "save_every": None}
    config["evaluator"]["batch_size"] = config["train"]["batch_size"]
    run = runs.new("rows", replace(plan, job=replace(plan.job, config=config)))
    run.train().expect(FINISHED)
    metrics = run.result()["metrics"]
    whole, halves, declared = map(metrics.get, ("eval/loss", "eval/halves", "eval/declared"))
    if halves is None:
        raise Skipped("the task computes no loss in evaluation mode")
    if not (declared or compare.is_close(whole, halves, run)):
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
    """Keeps every other row, padded with copies, so that random numbers fall as before."""
    mask, rows = batch["mask"], np.arange(len(batch["mask"]))
    kept = rows % 2 == parity
    copied = np.where(kept, rows, np.minimum(rows ^ 1, len(rows) - 1))
    half = map_leaves(lambda _, a: a[copied] if a.shape[:1] == rows.shape else a, batch)
    return half | {"mask": mask * getattr(mask, "new_tensor", np.float32)(kept)}


def _random_kills(runs: Runs, plan: Plan, kills: int) -> str:
    # A kill falls within one round of saves and an evaluation after its step. With two rounds for
    # each, the run outlasts them; if it doesn't, the rest go to another.
    plan = replace(plan, steps=plan.evaluate_every * (2 * kills + 2))
    reference = runs.reference(plan)
    rng = random.Random(plan.job.config["seed"])
    phases: Counter[str] = Counter()
    starts: list[int] = []
    while (before := phases.total()) < kills:
        starts += _kill_repeatedly(runs.new("kills", plan), reference, rng, kills, phases)
        if phases.total() == before:
            raise Failed("the run finished before any kill could land")
    hit = ", ".join(f"{phase} {count}" for phase, count in phases.most_common())
    resumed = len(set(starts) - {0})
    return f"{kills} kills ({hit}); resumed from {resumed} different steps"


def _kill_repeatedly(
    run: Run, reference: Run, rng: random.Random, kills: int, phases: Counter[str]
) -> list[int]:
    """Adds to `phases` until it has `kills`, and returns the steps that attempts started from."""
    period, starts = run.plan.evaluate_every, [0]
    times = [lines[0]["time"] for lines in reference.attempts[0].trace().values()]
    seconds = statistics.median(b - a for a, b in zip(times, times[period:], strict=False))
    while True:
        with run.started() as attempt:
            # Past a second save, so that the attempt has committed one and the run moves on.
            steps = run.plan.save_every + 1 + rng.randrange(period)
            pause, rank = rng.uniform(0, seconds), rng.randrange(run.plan.processes)
            killed = phases.total() < kills and _kill(attempt, rank, steps, pause)
            attempt.wait()
        compare.check_attempt(run, reference, starts[-1])
        if attempt.code == FINISHED:
            break
        error = run.result().get("error", {})
        if not (killed and "SIGKILL" in error.get("message", "")):
            raise Failed("the run failed on its own", attempt.last_output())
        attempt.expect(FAILED)
        torn = len([*run.path.glob("checkpoints/*")]) > len(run.checkpoints())
        phase = error["phase"]
        phases[f"{phase} beside a save" if torn and phase != "save" else phase] += 1
        starts.append(max(run.checkpoints(), default=0))
    compare.check_end(run, reference)
    run.discard()
    return starts


def _kill(attempt: Attempt, rank: int, steps: int, pause: float) -> bool:
    """Kills `rank`, `pause` seconds after it has made `steps` steps. False if it ended first."""
    path = attempt.folder / f"rank{rank}.jsonl"
    while not path.exists():
        if attempt.ended_within(10 * POLL_SECONDS):
            return False
    with path.open("rb") as file:
        text = b""
        while (text := text + file.read()).count(b"\n") <= steps:  # the first line is the start
            if attempt.ended_within(POLL_SECONDS):
                return False
    if not attempt.ended_within(pause):
        with suppress(ProcessLookupError):
            os.kill(json.loads(text.partition(b"\n")[0])["pid"], signal.SIGKILL)
            return True
    return False
