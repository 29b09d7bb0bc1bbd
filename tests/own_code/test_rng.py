"""Python's and NumPy's global generators follow the seed and the step."""

import random

import numpy as np
import pytest

from tests.harness import PLAIN, Run, needs_backend, tiny
from tests.samples.plain import Softmax
from tests.samples.sources import Blobs, blobs
from trainkeel.base.faults import Fault
from trainkeel.stats import Max, Min


class Drawing(Softmax):
    """Draws from the global generators wherever a task can."""

    def __init__(self, setup):
        super().__init__(setup)
        self.scale = 1 + random.random()

    def init(self, rng):
        return super().init(np.random.default_rng(np.random.randint(2**31)))

    def train_step(self, state, batch, rng):
        mix = np.random.beta(8, 1) * random.uniform(0.9, 1)
        state, stats = super().train_step(state, batch | {"inputs": mix * batch["inputs"]}, rng)
        return state, stats | {"most": Max(mix), "least": Min(mix)}

    def eval_step(self, model, batch):
        return super().eval_step(model * self.scale * np.random.uniform(0.9, 1), batch)


class SplitAtRandom(Blobs):
    def __init__(self, size):
        super().__init__(size, seed=np.random.randint(2**31))


class SplitByTorch(Blobs):
    def __init__(self, size):
        import torch

        super().__init__(size, seed=torch.randint(2**31, ()).item())


@pytest.mark.parametrize("processes", [1, 2])
def test_a_task_that_uses_them_repeats_and_resumes(processes, tmp_path):
    job = (*PLAIN, *blobs(), f"task._target_={__name__}.Drawing", "train.log_every=1")
    job += (f"data.train._target_={__name__}.SplitAtRandom", f"cluster.processes={processes}")
    whole, run, other = (Run(tmp_path / name, *job) for name in ("whole", "run", "other"))
    whole.train()
    run.train(code=75, fault=Fault("SIGTERM", "step", 13))
    run.train("data.workers=1")
    run.assert_equals(whole)
    most, least = whole.curve("train/most"), whole.curve("train/least")
    assert len({*most.values(), *least.values()}) == 40 * processes  # new for each step and rank
    if processes == 1:
        assert run.evaluated()["metrics"] == whole.result["metrics"]
        other.train("seed=1")
        assert not set(other.curve("train/most").values()) & set(most.values())


@needs_backend("torch")
def test_a_data_worker_builds_the_set_that_its_rank_drew_from_torch(tmp_path):
    job = (*tiny("torch"), *blobs(), f"data.train._target_={__name__}.SplitByTorch")
    alone, helped = Run(tmp_path / "alone", *job), Run(tmp_path / "helped", *job, "data.workers=1")
    alone.train(), helped.train()
    helped.assert_equals(alone)
