"""The four safety layers, and the plain version of each. They work in any training loop."""

from trainkeel.safety.allgather import LocalStats, StatsAllgather
from trainkeel.safety.evaluator import CheckpointedEvaluator, Evaluator
from trainkeel.safety.metric_writer import PlainMetricWriter, SafeMetricWriter
from trainkeel.safety.readiness import DataReadiness, NoReadiness

__all__ = [
    "CheckpointedEvaluator",
    "DataReadiness",
    "Evaluator",
    "LocalStats",
    "NoReadiness",
    "PlainMetricWriter",
    "SafeMetricWriter",
    "StatsAllgather",
]
