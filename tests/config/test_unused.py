"""A key that a job would pass over is refused, or warned of."""

import pytest

from tests.harness import PLAIN, Run

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.batch_size=8", "Did you mean evaluator.batch_size?"),
        ("optimizer.lr=1", "optimizer.lr has no effect on an evaluation"),
        ("logger=csv", "logger has no effect"),
        ("run.init_from=other", "run.init_from has no effect"),
    ],
)
def test_eval_refuses_a_key_of_training(override, message, shared_run):
    (line,) = shared_run(*PLAIN).eval(override, code=2).output.splitlines()
    assert message in line


def test_eval_takes_what_the_run_was_trained_with(tmp_path):
    run = Run(tmp_path / "run", *PLAIN, "+vars.batch=32")
    run.train()
    assert run.evaluated("train.steps=40", "vars.batch=32")["metrics"] == run.result["metrics"]
    assert "vars.batch has no effect" in run.eval("vars.batch=9", code=2).output
    found = run.evaluated("vars.batch=9", "evaluator.max_examples=${vars.batch}")
    assert found["metrics"]["eval/examples"] == 9


def test_keys_that_another_overrules(tmp_path):
    given = ("evaluator=none", "evaluator.max_examples=5", "train.epochs=0.1", "train.steps=7")
    given += ("checkpointer.store=null", "checkpointer.every=2", "run.remote_timeout=5")
    output = Run(tmp_path / "run", *PLAIN[:2], *given).train().output
    assert [line for line in output.splitlines() if line.startswith("Warning")] == [
        "Warning: evaluator.max_examples will have no effect with evaluator=none.",
        "Warning: checkpointer.every will have no effect with checkpointer=none.",
        "Warning: train.steps will have no effect unless you add train.epochs=null.",
        "Warning: run.remote_timeout will have no effect without run.remote.",
    ]
