"""Tries a config against kills and faults. `run_drill` is `trainkeel drill` for use in tests."""

from trainkeel.drill.trials import TRIALS, run_drill
from trainkeel.drill.verdict import Verdict

__all__ = ["TRIALS", "Verdict", "run_drill"]
