"""The four safety layers, each beside what stands in when it is off. They work in any loop."""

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
