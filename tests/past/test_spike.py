"""The spike hook, and the page that starts from it."""

import re
from types import SimpleNamespace

import pytest

from starter.hooks.spike import Spike
from tests.harness import PLAIN, Run, needs_backend
from tests.past.samples import rows, steps_with_the_bad_example
from tests.project.checkouts import Checkout
from trainkeel.base.faults import Fault


def named(text):
    return [int(step) for step in re.findall(r"trainkeel replay \S.* --step (\d+)", text)]


@pytest.mark.parametrize(
    ("window", "threshold", "steps"), [(4, 5, [7, 15]), (10, 5, [15]), (4, 40, [7])]
)
def test_a_loss_far_above_the_windows_median_is_a_spike(window, threshold, steps, caplog):
    losses = {step: 1 + step % 2 / 10 for step in range(1, 21)} | {7: 9.0, 12: 0.1, 15: 2.0}
    run = SimpleNamespace(losses=losses, rank=0, path="run", replaying=False)
    Spike(window, threshold).after_step(run)
    assert named(caplog.text) == steps


@pytest.mark.slow
def test_the_window_survives_a_resume(tmp_path):
    hook = "hooks=spike", "hooks.spike.window=8", "hooks.spike.every=1"
    first = steps_with_the_bad_example(40)[0]
    run = Run(tmp_path / "run", *PLAIN, *rows(spoilt=100), *hook)
    assert not named(run.train(fault=Fault("SIGTERM", "step", first - 2), code=75).output)
    assert named(run.train().output)[0] == first


@pytest.mark.slow
@pytest.mark.exhaustive
@needs_backend("jax")
def test_the_page_finds_the_planted_example_and_branches_past_it(tmp_path):
    checkout = Checkout.of_working_tree(tmp_path)
    checkout.borrow_environment()
    blocks = re.findall(r"```sh\n(.*?)```", checkout.read("docs/going-back.md"), re.S)
    output = checkout.run("bash", "-e", "-c", "\n".join(["source .venv/bin/activate", *blocks]))
    assert named(output) == [209] * 4  # the trunk and its three cool-downs
    assert re.search(r"By loss, before its update:\n +example 1234 ", output)
    assert "The runs first differ at step 209" in output
    assert len({Run(p).result["best"]["value"] for p in tmp_path.glob("sweeps/cool/sch*")}) == 3
