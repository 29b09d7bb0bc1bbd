from pathlib import Path

import pytest

from tests.harness import Run, needs_backend

pytestmark = [pytest.mark.slow, needs_backend("kauldron")]


def test_a_configs_metrics_dont_take_the_place_of_ours(tmp_path):
    config = Path(__file__).with_name("clashing_config.py")
    monitor = ("train.monitor=eval/metrics/lr", "train.monitor_mode=max")
    run = Run(tmp_path / "run", "backend=kauldron", f"backend.config={config}", *monitor)
    run.train("train.steps=4")
    for part in ("train", "eval"):
        assert run.curve(f"{part}/loss") == pytest.approx(run.curve(f"{part}/losses/xent"))
        for name in ("loss", "lr", "examples"):
            assert run.curve(f"{part}/metrics/{name}") == run.curve(f"{part}/accuracy") != {}
    assert run.curve("train/lr") == pytest.approx({4: 0.05 / 4})
    assert run.curve("eval/examples") == {4: 103}
