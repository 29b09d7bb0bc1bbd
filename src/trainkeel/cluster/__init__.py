"""Agreement among processes over the host channel, never through the device communicator."""

from trainkeel.cluster.collective import (
    assert_same,
    collective_call,
    propagate_error,
    rank_zero_call,
)
from trainkeel.cluster.failure import is_oom_error
from trainkeel.cluster.peers import CollectiveError, Peers

__all__ = [
    "CollectiveError",
    "Peers",
    "assert_same",
    "collective_call",
    "is_oom_error",
    "propagate_error",
    "rank_zero_call",
]
