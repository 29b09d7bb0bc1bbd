"""A mistake gets one short message and exit 2, changes nothing, and imports no framework."""

import pytest

from tests.harness import TINY, Run, backends, needs_backend, python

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
    (["seed=(1"], "Can't read the override"),
    pytest.param(
        ["backend=torch", "checkpointer=orbax"],
        "works only with jax",
        marks=[needs_backend("torch"), needs_backend("jax")],
    ),
]


@pytest.mark.parametrize(("overrides", "message"), MISTAKES)
def test_a_bad_config(overrides, message, tmp_path):
    process = python("-X", "importtime", "train.py", *overrides, f"run.dir={tmp_path}/run", code=2)
    *imports, last = process.output.splitlines()
    assert all(line.startswith("import time:") for line in imports)
    assert not {line.split()[-1] for line in imports} & {"jax", "torch", "numpy"}
    assert last.startswith("Error: ") and message in last and "secret" not in last
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("backend", backends())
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
