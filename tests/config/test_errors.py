"""A mistake gets one short message and exit 2, changes nothing, and imports no framework."""

import pytest

from tests.harness import TINY, Run, needs_backend, python, sampled_on

MISTAKES = [
    (["optimizer.lrr=1"], "Did you mean optimizer.lr?"),
    (["+sed=3"], "Did you mean seed?"),
    (["+train.step=3"], "Did you mean train.steps?"),
    (["model=mpl"], "Did you mean model=mlp?"),
    (["train.batch_size=0"], "train.batch_size=0 isn't allowed: expected greater than 0"),
    (["train.microbatches=many"], "a valid integer, or 'auto'"),
    (["model.dropout=1.5"], "model.dropout=1.5 isn't allowed"),
    (["data=custom"], "data.train._target_ needs a value"),
    (["evaluator=none", "train.patience=2"], "train.patience counts evaluations"),
    (["+task._needs_.no_such_module=files"], "pip install -e '.[files]'"),
    (["run.remote=s3://key:secret@bucket/run"], "credentials in the environment"),
    (["--resolve"], "--resolve needs --cfg"),
    (["--config-dir=nowhere"], "isn't a folder"),
    (["seed=(1"], "Can't read the override"),
    pytest.param(
        ["backend=torch", "checkpointer=orbax"],
        "works only with jax",
        marks=[needs_backend("torch"), needs_backend("jax")],
    ),
]


@pytest.mark.parametrize(("overrides", "message"), MISTAKES)
def test_a_bad_config(overrides, message, tmp_path):
    process = python("train.py", *overrides, f"run.dir={tmp_path}/run", code=2, preload="plain")
    (line,) = process.output.splitlines()
    assert line.startswith("Error: ") and message in line and "secret" not in line
    assert not list(tmp_path.iterdir())


def test_the_last_check_of_a_config_comes_before_numpy_is_imported(tmp_path):
    job = ("evaluator=none", "train.patience=2", f"run.dir={tmp_path}/run")
    *imports, last = python("-X", "importtime", "train.py", *job, code=2).output.splitlines()
    assert "train.patience counts evaluations" in last
    assert {line.split()[-1] for line in imports} & {"jax", "torch", "numpy", "hydra"} == {"hydra"}


@pytest.mark.slow
@sampled_on("torch")
@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("+model.hiden=[3]", "Did you mean model.hidden?"),
        pytest.param("model.hidden=3", "expected a valid list", marks=pytest.mark.exhaustive),
        pytest.param("task=language_model", "needs tokens", marks=pytest.mark.exhaustive),
    ],
)
def test_a_mistake_that_only_the_target_can_tell(backend, override, message, tmp_path):
    run = Run(tmp_path / "new" / "run", f"backend={backend}", *TINY, override)
    (line,) = run.train(code=2).output.splitlines()
    assert message in line
    assert not list(tmp_path.iterdir())
