"""Sweeps with wandb's real client and agent, against the stand-in server."""

import json
import os
import shlex
import sys
from pathlib import Path

import pytest
import yaml

from tests.harness import PLAIN, ROOT, Run, python
from tests.loggers import readers
from tests.loggers.wandb_server import serving
from tests.sweep.sweeping import Sweep
from trainkeel.base.faults import Fault

pytestmark = [pytest.mark.services, pytest.mark.slow]

SCRIPT = """import runpy, sys
sys.argv.insert(1, "--config-dir={root}/tests/samples/conf")
runpy.run_path("{root}/train.py", run_name="__main__")
"""


def test_each_trial_is_one_run_even_if_it_is_stopped_and_continued_by_hand(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT.format(root=ROOT))
    shared = {"experiment": "plain", "train.steps": 40, "train.log_every": 7, "train.epochs": None}
    with serving() as server:
        server.trials = [
            ("first", shared | {"optimizer.lr": 0.01, "model.hidden": [8, 4]}),
            ("second", shared | {"optimizer": {"lr": 1e-05}}),
        ]
        env = server.environment(tmp_path) | {"SLURM_JOB_ID": 1}
        env["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        stop = Fault("SIGTERM", "step", 25, marker=str(tmp_path / "stopped")).environment()
        agent = ("-m", "wandb", "agent", "--count=2", "team/digits/abc")
        output = python(*agent, env=env | stop, cwd=tmp_path).output
        first, second = (Run(tmp_path / "runs/wandb-abc" / name) for name in ("first", "second"))
        assert [first.result["status"], second.result["status"]] == ["preempted", "finished"]
        again = output.partition("To continue:\n")[2].splitlines()[0]
        python(*shlex.split(again)[1:], env=env, cwd=tmp_path)

    assert list(server.runs) == ["first", "second"]
    for name, run, lr in (("first", first, 0.01), ("second", second, 1e-05)):
        assert run.result["status"] == "finished"
        assert yaml.safe_load((run.dir / "config.yaml").read_text())["optimizer"]["lr"] == lr
        assert readers.wandb_numbers(server.rows_of(name)) == readers.numbers(run.rows)
        opened = server.runs[name]
        assert (opened["sweep"], opened["project"]) == ("abc", "digits")
        assert json.loads(opened["config"])["optimizer"]["value"]["lr"] == lr


def test_a_pruned_job_and_a_survivor_each_have_one_run_with_all_their_rows(tmp_path):
    sweep = Sweep(tmp_path / "sweep", *PLAIN, "optimizer.lr=0.001,0.01", "sweep.prune_at=[20]")
    with serving() as server:
        sweep.run("logger=wandb", env=server.environment(tmp_path))
    assert [run.result["status"] for run in sweep.runs] == ["pruned", "finished"]
    assert list(server.runs) == [run.result["id"] for run in sweep.runs]
    for run in sweep.runs:
        assert readers.wandb_numbers(server.rows_of(run.result["id"])) == readers.numbers(run.rows)
