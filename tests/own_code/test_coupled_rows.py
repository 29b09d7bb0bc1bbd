"""A loss that compares the rows of a batch is never split into microbatches unasked."""

import importlib

import numpy as np
import pytest

from tests.harness import PLAIN, ROOT, Run, sampled_on
from tests.samples.plain import Softmax
from trainkeel.drill import run_drill
from trainkeel.stats import Loss

pytestmark = pytest.mark.slow
CONTRASTIVE = f"task._target_={__name__}.contrastive", "+task.framework=${backend.framework}"


class Declared(Softmax):
    coupled_rows = True

    def train_step(self, state, batch, rng):
        raise MemoryError


def contrastive(setup, framework, declared=False):
    """Each row's logits must pick out that row among all of the batch's. Its metrics don't."""
    base = importlib.import_module(f"starter.{framework}.classify").Classify

    class Contrastive(base):
        coupled_rows = declared

        def loss(self, model, batch):
            codes = self.logits(model, batch)
            scores = np.e ** (codes @ codes.T / 10) * batch["mask"]
            return {"loss": Loss.of(1 - (scores.diagonal() / scores.sum(1)) ** 0.1, batch["mask"])}

    return Contrastive(setup)


def test_microbatches_are_refused_and_auto_leaves_the_batch_whole(tmp_path):
    run = Run(tmp_path / "run", *PLAIN, f"task._target_={__name__}.Declared")
    assert "declares coupled_rows" in run.train("train.microbatches=2", code=2).output
    assert "out of memory" in run.train("train.microbatches=auto", code=1).output
    assert len(run.attempts) == 1


@sampled_on("torch")
@pytest.mark.parametrize(
    ("job", "status"),
    [
        ([*CONTRASTIVE], "fail"),
        pytest.param(
            [*CONTRASTIVE, "+task.declared=true"],
            "pass",
            marks=pytest.mark.exhaustive,
        ),
        (["model=cnn", "model.channels=[4]", "model.dropout=0.3", "train.batch_size=7"], "pass"),
    ],
    ids=["undeclared", "declared", "batch norm"],
)
def test_the_drill_tells(backend, job, status, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    (verdict,) = run_drill([f"backend={backend}", *job], trials=["rows"], folder=tmp_path)
    assert verdict.status == status, verdict
    assert ("coupled_rows = True" in verdict.cause) == (status == "fail")
