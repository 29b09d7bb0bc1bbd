"""How a trial came out."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Verdict:
    trial: str
    status: Literal["pass", "fail", "skip"]
    detail: str  # what was seen
    cause: str = ""  # of a failure: the likely cause, and the mend


class Skipped(Exception):
    """The config rules the trial out."""


class Failed(Exception):
    def __init__(self, detail: str, cause: str = "") -> None:
        super().__init__(detail)
        self.detail, self.cause = detail, cause

    def verdict(self, trial: str) -> Verdict:
        return Verdict(trial, "fail", self.detail, self.cause)
