"""Which GPUs a sweep's jobs are shown. No job uses one."""

import os
from types import SimpleNamespace

import pytest

from tests.harness import PLAIN, needs
from tests.sweep.sweeping import Sweep, frozen
from trainkeel.base.faults import Fault
from trainkeel.sweep.gpus import Gpus

pytestmark = [pytest.mark.rigs, pytest.mark.slow]


@needs("hydra_plugins.hydra_joblib_launcher")
def test_jobs_side_by_side_have_their_own_gpus_and_a_killed_one_s_is_handed_on(tmp_path):
    sweep = Sweep(
        tmp_path, *PLAIN, "hydra/launcher=joblib", "hydra.launcher.n_jobs=3", "seed=0,1,2"
    )
    env = {"CUDA_VISIBLE_DEVICES": "5,7"}
    with sweep.start(fault=Fault("SIGSTOP", "step", 2), env=env) as process:

        def held():
            return {p: p.environ()["CUDA_VISIBLE_DEVICES"] for p in frozen(process.descendants())}

        process.until(lambda: len(held()) == 2)
        before = held()
        assert sorted(before.values()) == ["5", "7"]
        victim = next(iter(before))
        victim.kill()
        process.until(lambda: held().keys() - before.keys())
        (third,) = held().keys() - before.keys()
        assert held()[third] == before[victim]


@pytest.mark.parametrize(
    ("per_job", "cluster", "expected"),
    [
        (None, {}, "4"),
        (None, {"processes": 2}, "4,5"),
        (3, {}, "4,5,6"),
        (0, {}, "4,5,6,7"),
        (1, {"device": "cpu"}, "4,5,6,7"),
    ],
)
def test_how_many_gpus_a_job_sees(tmp_path, monkeypatch, per_job, cluster, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    gpus = Gpus.under(SimpleNamespace(_target_="joblib", n_jobs=2), per_job)
    with gpus.reserved({"cluster": {"processes": 1} | cluster}, tmp_path, lambda: False):
        assert os.environ["CUDA_VISIBLE_DEVICES"] == expected
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "4,5,6,7"
