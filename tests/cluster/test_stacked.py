"""Stats of joined steps merge to the bits that they give one step at a time."""

from functools import reduce

import numpy as np
import pytest

from trainkeel.base import wire
from trainkeel.cluster import merging
from trainkeel.cluster.merging import Stacked
from trainkeel.cluster.peers import Peers
from trainkeel.stats import Concat, Confusion, LatestValue, Loss, Max, Work

ROOM = 40


@pytest.mark.parametrize("seed", range(5))
def test_any_cut_of_a_window_merges_alike(seed):
    rng = np.random.default_rng(seed)

    def drawn(*shape):
        return (10 ** rng.uniform(-9, 9, (ROOM, *shape))).astype("f4")

    def span(steps):
        stats = {
            "loss": [Loss(drawn(), drawn()) for _ in range(3)],  # one a microbatch
            "confusion": Confusion(drawn(2, 2)),
            "work": Work(rng.integers(2**31, size=ROOM, dtype="i4"), drawn()),
            "most": Max(drawn()),
            "norm": LatestValue(drawn()),
            "rows": Concat(drawn(3), drawn(3) > 1),
        }
        return Stacked(stats, steps).on_host()

    spans = [span(steps) for steps in rng.integers(1, ROOM, 3).tolist()]
    at_once = reduce(lambda window, span: span.merged_into(window), spans, {})
    steps = merging.gather([stats for span in spans for stats in span.each()], Peers())
    singly = reduce(merging.merge, steps, {})
    assert wire.digest(merging.pack(at_once)) == wire.digest(merging.pack(singly))
