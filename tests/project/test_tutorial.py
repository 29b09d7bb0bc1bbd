"""The Slurm section is in tests/services/test_tutorial.py."""

import pytest

from tests.harness import needs, needs_backend, strict_json
from tests.project.tutorial import follow, runs_in

pytestmark = [pytest.mark.slow, needs_backend("jax"), needs("pyarrow", "matplotlib")]


@pytest.mark.install
def test_from_a_fork_to_a_report(checkout):
    follow(checkout, leave_out=("make test", "make drill", "launcher=slurm"))
    runs = {run.attempts[0]["choices"]["model"]: run for run in runs_in(checkout, "runs")}
    assert runs["mlp"].result["metrics"]["eval/accuracy"] >= 0.96
    assert strict_json(checkout.read("runs/wine-best.json"))["metrics"]["eval/accuracy"] >= 0.9
    assert [run.result["status"] for run in runs_in(checkout, "sweeps/lr")] == ["finished"] * 2
    assert (checkout.path / "sweeps/lr/report.html").is_file()
    assert "-e .[files]" in checkout.read(".venv/pip.log")


@pytest.mark.exhaustive
@pytest.mark.timeout(1800)
def test_the_new_model_passes_its_inherited_tests_and_the_drill(checkout):
    output = follow(checkout, leave_out=("debug=step", "eval.py", "hydra.sweep.dir"))
    assert " 2 passed in " in output
    assert " passed, 0 failed" in output
