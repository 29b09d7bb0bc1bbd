"""The trials that kill a run: planted faults one after another, and SIGKILL at random moments.

The attempt that resumes from one fault meets the next, which takes half the launches.
"""

import json
import math
import os
import random
import signal
import statistics
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from trainkeel.base.errors import FAILED, FINISHED, PREEMPTED
from trainkeel.base.faults import Fault
from trainkeel.drill.compare import check_attempt, check_end
from trainkeel.drill.plan import Plan
from trainkeel.drill.runs import Attempt, Failed, Run, Runs, Verdict
from trainkeel.run.checkpoints import WITNESS

HEARTBEAT_TIMEOUT = 8  # seconds, while a rank is to be frozen


def planned_faults(plan: Plan, reference: Run) -> dict[str, Fault]:
    """In the order of their steps. A save begins once the one before it has been committed, so a
    fault after the second always leaves a checkpoint."""
    every, rank = plan.save_every, plan.processes - 1
    examples = reference.result()["metrics"].get("eval/examples", 1)
    eval_batches = math.ceil(examples / plan.job.config["evaluator"]["batch_size"])
    faults = {
        "sigterm": Fault("SIGTERM", "step", 1, rank),
        "kill-step": Fault("SIGKILL", "step", 2 * every + 1, rank),
        "frozen": Fault("SIGSTOP", "step", 2 * every + 1, rank),
        "kill-evaluation": Fault("SIGKILL", "evaluation", min(2, eval_batches), rank),
        "kill-save": Fault("SIGKILL", "save", 4 * every, rank),
        "read": Fault("raise", "read", 5 * every, rank),
        "damage": Fault("SIGKILL", "step", 5 * every + 1, rank),
    }
    if plan.has_own_evaluators:  # they may run only at the end
        faults["kill-evaluation"] = replace(faults.pop("kill-evaluation"), at=1)
    return faults


def chain(runs: Runs, plan: Plan, trials: list[str]) -> Iterator[Verdict]:
    """After a failure, the trials that are left go on in a new run."""
    reference = runs.reference(plan)
    faults = {k: fault for k, fault in planned_faults(plan, reference).items() if k in trials}
    if "kill-evaluation" in faults and not reference.evaluated():
        del faults["kill-evaluation"]
        yield Verdict("kill-evaluation", "skip", "the run has no evaluation")
    while faults:
        try:
            for verdict in _one_run(runs.new(next(iter(faults)), plan), reference, dict(faults)):
                del faults[verdict.trial]
                yield verdict
        except Failed as failure:
            del faults[trial := next(iter(faults))]
            yield failure.verdict(trial)


def _one_run(run: Run, reference: Run, faults: dict[str, Fault]) -> Iterator[Verdict]:
    """A failure belongs to the first trial that hasn't passed."""
    from_step, passed = 0, None
    for trial, fault in faults.items():
        limits = {"heartbeat_timeout": HEARTBEAT_TIMEOUT} if trial == "frozen" else {}
        attempt = run.train(fault, **limits)
        check_attempt(run, reference, from_step)
        if not attempt.fault_fired and attempt.code != FINISHED:
            raise Failed("the run failed on its own", attempt.last_words())
        if passed:
            yield passed
        what = _check_ending(run, attempt, fault)
        if trial == "damage":
            what = _damage_newest(run)
        from_step = max(run.checkpoints()[: -1 if trial == "damage" else None], default=0)
        if not from_step or (fault.point == "save" and from_step >= fault.at):
            raise Failed(f"{what}, and the committed checkpoints are {run.checkpoints()}")
        passed = Verdict(trial, "pass", f"{what}; resumed from step {from_step}")
    attempt = run.train()
    check_attempt(run, reference, from_step)
    attempt.expect(FINISHED)
    check_end(run, reference)
    run.discard()
    assert passed
    yield passed


def _check_ending(run: Run, attempt: Attempt, fault: Fault) -> str:
    """The run ended as it promises to, and says why."""
    unit = "batch" if fault.point == "evaluation" else "step"
    if not attempt.fault_fired:
        raise Failed(f"the run never came to the {fault.point} fault at {unit} {fault.at}")
    result = run.result()
    if fault.action == "SIGTERM":
        attempt.expect(PREEMPTED)
        if result["status"] != "preempted" or result["step"] not in run.checkpoints():
            raise Failed(f"it stopped at step {result['step']} unsaved", attempt.last_words())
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


def _damage_newest(run: Run) -> str:
    step = max(run.checkpoints(), default=0)
    files = [path for path in run.path.glob(f"checkpoints/{step}/**/*") if path.is_file()]
    files = [path for path in files if path.name != WITNESS]  # a checkpoint is whole without it
    if not files:
        raise Failed("no checkpoint was committed")
    largest = max(files, key=lambda path: path.stat().st_size)
    middle = largest.stat().st_size // 2
    with largest.open("r+b") as file:
        file.seek(middle)
        flipped = file.read(1)[0] ^ 1
        file.seek(middle)
        file.write(bytes([flipped]))
    return f"flipped a bit in checkpoint {step}"


POLL_SECONDS = 0.005


def random_kills(runs: Runs, plan: Plan, kills: int) -> str:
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
        check_attempt(run, reference, starts[-1])
        if attempt.code == FINISHED:
            break
        error = run.result().get("error", {})
        if not (killed and "SIGKILL" in error.get("message", "")):
            raise Failed("the run failed on its own", attempt.last_words())
        attempt.expect(FAILED)
        torn = len([*run.path.glob("checkpoints/*")]) > len(run.checkpoints())
        phase = error["phase"]
        phases[f"{phase} beside a save" if torn and phase != "save" else phase] += 1
        starts.append(max(run.checkpoints(), default=0))
    check_end(run, reference)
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
