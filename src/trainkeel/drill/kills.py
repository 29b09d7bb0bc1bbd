"""SIGKILL from outside, at seeded random moments, again and again through one long run."""

import json
import os
import random
import signal
import statistics
from collections import Counter
from contextlib import suppress
from dataclasses import replace

from trainkeel.base.errors import FAILED, FINISHED
from trainkeel.drill.compare import check_attempt, check_end
from trainkeel.drill.plan import Plan
from trainkeel.drill.runs import Attempt, Run, Runs
from trainkeel.drill.verdict import Failed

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
        starts += _one_run(runs.new("kills", plan), reference, rng, kills, phases)
        if phases.total() == before:
            raise Failed("the run finished before any kill could land")
    hit = ", ".join(f"{phase} {count}" for phase, count in phases.most_common())
    resumed = len(set(starts) - {0})
    return f"{kills} kills ({hit}); resumed from {resumed} different steps"


def _one_run(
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
