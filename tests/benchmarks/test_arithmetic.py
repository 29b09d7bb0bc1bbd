import math

import pytest

from benchmarks.results import Result
from benchmarks.trace import BenchmarkError, Trace, loss_gap


def trace(*rows, start=None):
    marks = [{"kind": "train", "step": s, "time": 1000 + t, "loss": loss} for s, t, loss in rows]
    starts = [] if start is None else [{"kind": "start", "step": start, "time": 1000}]
    return Trace(began=1000, marks=starts + marks)


def test_the_rate_leaves_out_the_warm_up_and_counts_every_later_pause():
    seen = trace((50, 9, 1), (100, 9.4, 1), (150, 10, 1), (200, 10.5, 1), (250, 14, 1))
    assert seen.rate(warm_up=0.5) == pytest.approx(100 / 4)


def test_the_first_step_is_found_from_a_partial_window_after_a_resume():
    assert trace((50, 5.49, 1)).seconds_to_first_step(rate=100) == pytest.approx(5)
    assert trace((250, 5.09, 1), start=240).seconds_to_first_step(rate=100) == pytest.approx(5)


def test_the_ratio_is_the_median_over_pairs_and_not_the_ratio_of_medians():
    result = Result("Speed", "steps/s", [100, 200, 900], [200, 100, 1000], target=("≥", 0.95))
    assert result.line() == (
        "| Speed | 200 steps/s | 200 steps/s | 0.900 | 0.500 to 2.000 | ≥ 0.95 | **no** |"
    )


def test_with_no_peer_the_target_is_on_our_own_figure():
    assert Result("Help", "s", [0.4, 0.6, 3], target=("<", 1)).met
    assert not Result("Help", "s", [0.4, 1, 3], target=("<", 1)).met


@pytest.mark.parametrize("second", [(100, 2, 1.1), (100, 2, math.nan), (101, 2, 1.0)])
def test_a_peer_that_did_other_work_is_refused(second):
    ours = trace((50, 1, 2.0), (100, 2, 1.0))
    assert loss_gap(ours, trace((50, 1, 2.0), (100, 2, 1.001))) == pytest.approx(1e-3, rel=0.01)
    with pytest.raises(BenchmarkError, match="disagree"):
        loss_gap(ours, trace((50, 1, 2.0), second))
