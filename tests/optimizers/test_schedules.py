import numpy as np
import pytest

from trainkeel.schedules import Linear, Wsd


@pytest.mark.parametrize(
    ("schedule", "corners"),
    [
        (Linear(20, 4), {0: 1 / 4, 3: 1, 4: 1, 20: 0}),
        (Linear(20), {0: 1, 20: 0}),
        (Wsd(20, 4, decay_steps=5), {0: 1 / 4, 3: 1, 15: 1, 20: 0}),
        (Wsd(20, 2), {0: 1 / 2, 1: 1, 14: 1, 20: 0}),
    ],
)
def test_a_schedule_joins_its_corners_and_stays_at_zero(schedule, corners):
    done = np.arange(30)
    expected = np.interp(done, list(corners), list(corners.values()))
    np.testing.assert_allclose([schedule(int(n)) for n in done], expected, atol=1e-12)
    np.testing.assert_allclose(schedule(done, np), expected, atol=1e-12)
