"""Drawn models, optimizers and settings train as a plain loop trains them, and resume exactly."""

from pathlib import Path

import pytest

from tests.harness import needs_backend, ranks

pytestmark = [pytest.mark.slow, needs_backend("torch")]


@pytest.mark.parametrize(
    ("size", "seeds"),
    [
        (1, range(30)),
        (2, range(1000, 1010)),
        pytest.param(1, range(300), marks=pytest.mark.exhaustive),
        pytest.param(2, range(1000, 1200), marks=pytest.mark.exhaustive),
        pytest.param(3, range(2000, 2060), marks=pytest.mark.exhaustive),
        pytest.param(4, range(3000, 3060), marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_drawn_cases(size, seeds, tmp_path):
    command = [Path(__file__).with_name("torch_drawn.py"), tmp_path, seeds.start, seeds.stop]
    with ranks([command] * size, preload="torch") as processes:
        for process in processes:
            output = process.wait(deadline=550).output
            assert f"{len(seeds)} agreed" in output.splitlines(), output
