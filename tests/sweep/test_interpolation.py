"""An override may refer to a key that is swept."""

import pytest
import yaml

from tests.harness import PLAIN
from tests.sweep.sweeping import Sweep
from trainkeel.launch.jobs import short_hash

pytestmark = pytest.mark.slow


def test_a_swept_value_reaches_the_keys_that_use_it(tmp_path):
    sweep = Sweep(tmp_path, *PLAIN, "+vars.width=16,32", "model.hidden=[${vars.width}]")
    sweep.run("hydra.sweep.subdir=w${vars.width}")
    for width in (16, 32):
        config = yaml.safe_load((tmp_path / f"w{width}" / "config.yaml").read_text())
        assert config["model"]["hidden"] == [width]


def test_a_job_is_named_from_resolved_values(tmp_path):
    job = (*PLAIN[:2], "train.steps=2", "+vars.tag='${oc.env:TAG}'")
    Sweep(tmp_path, *job).run(env={"TAG": "blue"})
    pairs = [("experiment", "plain"), ("train.steps", "2"), ("vars.tag", "'blue'")]
    assert (tmp_path / f"job_{short_hash(*pairs)}" / "result.json").exists()


def test_a_reference_to_nothing_is_a_message(tmp_path):
    output = Sweep(tmp_path, *PLAIN, "seed=0,1", "model.hidden=[${vars.absent}]").run(code=2).output
    assert "'vars.absent' not found" in output and "Traceback" not in output
