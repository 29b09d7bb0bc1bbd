import pytest

from tests.harness import needs, needs_backend
from tests.project.checkouts import Checkout
from tests.project.tutorial import follow, runs_in

pytestmark = [pytest.mark.services, pytest.mark.slow, needs_backend("jax")]


@needs("pyarrow", "submitit")
def test_the_tutorials_sweep_runs_on_slurm(slurm, tmp_path):
    checkout = Checkout.of_working_tree(tmp_path)
    elsewhere = ("debug=step", "make test", "eval.py", "make drill", "sweeps/lr")
    follow(checkout, leave_out=elsewhere, env=slurm.env)
    runs = runs_in(checkout, "sweeps/cluster")
    assert [(run.result["status"], run.attempts[0]["processes"]) for run in runs] == [
        ("finished", 2)
    ] * 2
