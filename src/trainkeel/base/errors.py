"""Exit codes, and the errors that are shown as a message rather than a traceback."""

import difflib
from collections.abc import Collection, Iterable, Iterator

from trainkeel.base.secrecy import printable, scrub

FINISHED = 0
FAILED = 1
BAD_INPUT = 2
PREEMPTED = 75
INTERRUPTED = 130


class UsageError(Exception):
    """Bad config or input. The message gives the cause and the fix, and the exit code is 2."""

    def __str__(self) -> str:
        return printable(scrub(super().__str__(), "message"))


class BadKey(UsageError):
    """A fault in one key of the config. The job adds the name of the file that sets it."""

    def __init__(self, message: str, key: str = "") -> None:
        super().__init__(message)
        self.key = key


class UnfitStep(UsageError):
    """A setting can't be honoured for this task, which shows only in a step."""


class RunError(Exception):
    """A failure that its message explains in full."""


class NotFinite(RunError):
    """Training has met NaN or infinity. All ranks raise it at the same step."""

    def __init__(self, message: str, step: int) -> None:
        super().__init__(message)
        self.step = step


class Stopped(Exception):
    """All ranks agreed to stop early."""


def describe(error: BaseException) -> str:
    """Returns the error as one message, which is safe to print and to save."""
    if isinstance(error, UsageError | RunError):
        return printable(scrub(str(error), "message"))
    if type(error).__name__ == "BdbQuit":
        return (
            "the debugger was quit, or had no terminal. To have one at breakpoint(), leave -m out, "
            "and set cluster.processes=1, cluster.restarts=0 and data.workers=0"
        )
    return printable(scrub(f"{type(error).__name__}: {error}".removesuffix(": ")))


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yields the error, and then each one that led to it."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def listed(names: Collection[str], most: int = 6) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(list(names)[:most]) + more


def did_you_mean(name: str, known: Iterable[str]) -> str:
    known = sorted(known)
    if close := difflib.get_close_matches(name, known, n=1):
        return f"Did you mean {close[0]}?"
    beside = [other for other in known if other.startswith(name[: name.rfind(".") + 1])]
    return f"Known: {listed(beside or known, most=30)}." if known else ""
