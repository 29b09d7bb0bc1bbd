"""What a release promised: its run folders open, and its conf/ and user code keep running.

Each archive was made by pack.py from that release. None is ever made again.
"""

import json
import re
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.harness import ROOT, Run, needs, needs_backend, python
from tests.project.checkouts import only_upstream
from tests.release.pack import WRITTEN_IN
from tests.sweep.sweeping import Sweep

pytestmark = [pytest.mark.slow, only_upstream]
exhaustive = pytest.mark.exhaustive
ROUNDING = 1e-5  # the release ran on another machine

IMPORT_ALL = """
import sys
from hydra.utils import get_object
for name in sys.argv[1:]:
    get_object(name)
"""


class Fork:
    """A fork of the release that has taken today's src/trainkeel, and kept all else."""

    def __init__(self, path):
        self.path = path
        with tarfile.open(Path(__file__).with_name("format1.tar.xz")) as archive:
            archive.extractall(path, filter="data")
        shutil.copytree(ROOT / "src" / "trainkeel", path / "src" / "trainkeel")
        for config in path.glob("runs/**/config.yaml"):
            config.write_text(config.read_text().replace(str(WRITTEN_IN), str(path)))
        self.contents = json.loads((path / "contents.json").read_text())

    def run(self, job, ending):
        here = f"={self.path}/examples/"
        overrides = [arg.replace("=examples/", here) for arg in self.contents["jobs"][job]]
        return Run(self.path / "runs" / f"{job}-{ending}", *overrides)

    def python(self, *args):
        return python(*args, cwd=self.path, env={"PYTHONPATH": str(self.path / "src")})


@pytest.fixture
def fork(tmp_path):
    return Fork(tmp_path)


def jobs(*rows):
    return [
        pytest.param(job, *more, marks=[needs_backend(job.split("-")[0]), *marks])
        for job, *more, marks in rows
    ]


def assert_same_training(run, reference):
    assert run.result["status"] == "finished"
    assert {key: run.curves[key] for key in reference.curves} == pytest.approx(
        reference.curves, abs=ROUNDING
    )
    assert run.result["best"] == pytest.approx(reference.result["best"], abs=ROUNDING)
    ours, theirs = (load_file(r.dir / "model.safetensors") for r in (run, reference))
    assert ours.keys() == theirs.keys()
    for name in theirs:
        np.testing.assert_allclose(ours[name], theirs[name], atol=ROUNDING, err_msg=name)


@pytest.mark.parametrize(
    ("job", "code"),
    jobs(
        ("jax", "today's", []),
        ("jax", "released", []),
        ("torch", "today's", []),
        ("torch-gan", "released", []),
        ("kauldron", "today's", []),
        ("kauldron", "released", [exhaustive]),
        ("kauldron-config", "today's", [exhaustive]),
    ),
)
def test_a_preempted_run_ends_as_the_release_would_have_ended_it(job, code, fork):
    """`code` is whose conf/ and user package it runs with."""
    run = fork.run(job, "preempted")
    stopped_at = run.result["step"]
    before = run.curves if (run.dir / "metrics.jsonl").exists() else {}
    output = (fork.python if code == "released" else python)(*run.command()).output
    assert "Allowed change" not in output
    assert run.attempts[-1]["from_step"] == stopped_at > 0
    assert before.items() <= run.curves.items()
    assert_same_training(run, fork.run(job, "finished"))


@pytest.mark.parametrize(
    "job", jobs(("jax", []), ("torch", []), ("kauldron", []), ("kauldron-config", [exhaustive]))
)
def test_a_finished_run_stays_finished_and_evaluates(job, fork):
    run = fork.run(job, "finished")
    before = run.files()
    assert "already finished" in run.train().output
    assert run.files() == before
    found = run.evaluated("evaluator.batch_size=100")  # so that no stored result answers
    assert found["step"] == 20
    assert found["metrics"] == pytest.approx(run.result["metrics"], abs=ROUNDING)


@needs_backend("torch")
def test_a_half_done_sweep_finds_its_jobs(fork):
    sweep = Sweep(fork.path / "runs" / "sweep", *fork.contents["sweep"][1:-1])
    short, long = sweep.job("train.steps=10"), sweep.job("train.steps=20")
    before = short.files()
    sweep.run()
    assert sweep.record("train.steps=10")["status"] == "skipped" and short.files() == before
    assert [run.dir for run in sweep.runs] == [short.dir, long.dir]
    assert long.attempts[-1]["from_step"] == 13
    assert_same_training(long, fork.run("torch", "finished"))


@pytest.mark.parametrize("job", jobs(("jax", [exhaustive]), ("torch", [])))
def test_a_run_can_be_branched_replayed_and_compared(job, fork):
    parent = fork.run(job, "finished")
    before = parent.files()
    child = Run(fork.path / "child", *parent.overrides, f"run.branch_from={parent.dir}")
    child.train("run.branch_step=13")
    assert_same_training(child, parent)
    shown = python("-m", "trainkeel", "replay", parent.dir, "--step", 12).output
    assert "Step 12 has 16 examples" in shown
    cut_short = fork.run(job, "preempted").dir
    shown = python("-m", "trainkeel", "diff", parent.dir, cut_short, code=1).output
    assert "first differ at step 14" in shown
    assert parent.files() == before


@needs("matplotlib")
@pytest.mark.parametrize("name", ["jax-preempted", "torch-finished", "kauldron-finished", "sweep"])
def test_reports(name, fork, capsys):
    from trainkeel.report.command import main

    folder = fork.path / "runs" / name
    assert main([str(folder)]) == 0
    shown = capsys.readouterr().out + (folder / "report.html").read_text()
    for path in [*folder.glob("result.json"), *folder.glob("*/result.json")]:
        assert f"{Run(path.parent).result['best']['value']:.4g}"[:4] in shown


@needs("jax", "torch", "kauldron", "transformers", "pyarrow", "tensorboard")
def test_every_released_name_and_target_imports(fork):
    text = "\n".join(path.read_text() for path in fork.path.glob("conf/**/*.yaml"))
    targets = re.findall(r"_target_: ((?:trainkeel|starter)\.\S+)", text)
    names = {
        name.replace("${backend.framework}", framework)
        for name in [*targets, *fork.contents["names"]]
        for framework in ("jax", "torch")
    }
    assert len(names) > 80
    fork.python("-c", IMPORT_ALL, *sorted(names))
