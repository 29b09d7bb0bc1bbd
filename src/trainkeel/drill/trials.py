"""The trials, in order."""

import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from trainkeel.base.errors import BAD_INPUT, FINISHED, PREEMPTED, UsageError, did_you_mean
from trainkeel.base.faults import Fault
from trainkeel.drill import compare
from trainkeel.drill.faults import chain, random_kills
from trainkeel.drill.plan import Plan, make_plan
from trainkeel.drill.rows import check_rows
from trainkeel.drill.runs import Failed, Runs, Skipped, Verdict

CHAINED = ("sigterm", "kill-step", "kill-evaluation", "kill-save", "read", "damage")
TRIALS = ("repeat", *CHAINED, "frozen", "processes", "rows")
STEPS = 12
_DIVIDED_DATA = re.compile(
    "can't be divided anew|divides its data by process|has its own stream|ranks' streams"
    "|stream is empty on rank"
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
        for verdict in _verdicts(Runs(scratch), plan, [t for t in TRIALS if t in trials], kills):
            verdicts.append(verdict)
            show(verdict)
    finally:
        if all(verdict.status != "fail" for verdict in verdicts):
            shutil.rmtree(scratch, ignore_errors=True)
    return verdicts


def _verdicts(runs: Runs, plan: Plan, trials: list[str], kills: int) -> Iterator[Verdict]:
    if "repeat" in trials:
        yield (verdict := _try("repeat", lambda: _repeat(runs, plan)))
        if verdict.status == "fail":
            for trial in trials[1:] + (["kills"] if kills else []):
                yield Verdict(trial, "skip", "needs a run that repeats")
            return
    if chained := [trial for trial in trials if trial in CHAINED]:
        yield from _chain(runs, lambda: plan, chained)
    if "frozen" in trials:
        yield from _chain(runs, lambda: _with_ranks(runs, plan), ["frozen"])
    if "processes" in trials:
        yield _try("processes", lambda: _other_count(runs, plan))
    if "rows" in trials:
        yield _try("rows", lambda: check_rows(runs, plan))
    if kills:
        yield _try("kills", lambda: random_kills(runs, plan, kills))


def _try(trial: str, function: Callable[[], str]) -> Verdict:
    try:
        return Verdict(trial, "pass", function())
    except Failed as failure:
        return failure.verdict(trial)
    except Skipped as reason:
        return Verdict(trial, "skip", str(reason))


def _chain(runs: Runs, plan: Callable[[], Plan], trials: list[str]) -> Iterator[Verdict]:
    try:
        yield from chain(runs, plan(), trials)
    except Failed as failure:  # of the reference
        yield from map(failure.verdict, trials)
    except Skipped as reason:
        yield from (Verdict(trial, "skip", str(reason)) for trial in trials)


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


def _shareable(runs: Runs, plan: Plan) -> Plan:
    """A machine that runs one process on an accelerator may have none for a second."""
    if plan.processes > 1:
        return plan
    first = runs.reference(plan).attempts[0].trace().get(0, [{}])[0]
    held = plan.job.config["train"].get("data_on_device", False)
    return replace(plan, on_cpu=first.get("device", "cpu") != "cpu", data_on_host=held)


def _with_ranks(runs: Runs, plan: Plan) -> Plan:
    if plan.processes > 1:
        return plan
    plan = replace(_shareable(runs, plan), processes=2)
    try:
        runs.reference(plan)
    except UsageError as error:
        raise _refusal(f"in 2 processes: {error}") from None
    return plan


def _refusal(message: str) -> Exception:
    """Data that the ranks divide may rule out another process count. Nothing else should."""
    if _DIVIDED_DATA.search(message):
        return Skipped(message)
    return Failed("another process count was refused", message)


def _other_count(runs: Runs, plan: Plan) -> str:
    """Stops with an evaluation owed, so that the other count evaluates the very same weights."""
    plan = _shareable(runs, plan)
    reference, run = runs.reference(plan), runs.new("processes", plan)
    other = plan.processes - 1 or 2
    run.train(Fault("SIGTERM", "evaluation" if reference.evaluated() else "step", 1)).expect(
        PREEMPTED
    )
    compare.check_attempt(run, reference, from_step=0)
    step = max(run.checkpoints(), default=0)
    shutil.rmtree(run.path / "evals", ignore_errors=True)  # or its progress would be reused
    attempt = run.train(processes=other)
    if attempt.code == BAD_INPUT:
        raise _refusal(attempt.refusal())
    attempt.expect(FINISHED)
    if not step or run.from_step() != step:
        raise Failed(f"it started from step {run.from_step()}, not {step}", attempt.last_words())
    compare.check_same_examples(run, reference)
    compare.check_same_evaluation(run, reference, step)
    run.discard()
    same = "same examples, same evaluation" if reference.evaluated() else "same examples"
    return f"went from {plan.processes} to {other} at step {step}: {same}"
