"""Tries a config against kills and faults. `run_drill` is `trainkeel drill` for use in tests."""

from trainkeel.drill.runs import Verdict
from trainkeel.drill.trials import TRIALS, run_drill

__all__ = ["TRIALS", "Verdict", "run_drill"]
