"""Where a run's wall time went, and how much of it went into steps that count."""

from collections.abc import Iterable

from trainkeel.report.runs import Run

USEFUL, REDONE, OTHER = "steps", "redone work", "other"
KINDS = ("start-up", "compile", "data wait", USEFUL, "evaluation", "checkpoints", REDONE, OTHER)
_KIND_OF_PHASE = {"read": "data wait", "step": USEFUL, "save": "checkpoints"}

Seconds = dict[str, float]  # by kind


def seconds_by_attempt(run: Run) -> list[Seconds]:
    """Redone work is an attempt's time in steps and data wait, times its share of lost steps."""
    dead = run.status in ("killed", "failed")
    kept = (run.result.get("checkpoint") or 0) if dead else float("inf")
    accounts = []
    for attempt in reversed(run.attempts):
        seconds = dict.fromkeys(KINDS, 0.0)
        for phase, spent in attempt.get("seconds", {}).items():
            seconds[_KIND_OF_PHASE.get(phase, phase if phase in KINDS else OTHER)] += spent
        first, last = attempt.get("from_step"), attempt.get("step", 0)
        if first is not None:
            lost = (last - max(min(kept, last), first)) / (last - first) if last > first else 0.0
            for kind in (USEFUL, "data wait"):
                seconds[REDONE] += seconds[kind] * lost
                seconds[kind] *= 1 - lost
            kept = min(kept, first)
        accounts.append(seconds)
    return accounts[::-1]


def total(accounts: Iterable[Seconds]) -> Seconds:
    accounts = list(accounts)
    return {kind: sum(seconds[kind] for seconds in accounts) for kind in KINDS}


def goodput(seconds: Seconds) -> float | None:
    whole = sum(seconds.values())
    return seconds[USEFUL] / whole if whole else None


def seconds_between_attempts(run: Run) -> float:
    return sum(
        max(after["started"] - before["started"] - sum(before["seconds"].values()), 0.0)
        for before, after in zip(run.attempts, run.attempts[1:], strict=False)
    )
