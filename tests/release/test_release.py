"""What a release promised: its run folders open, and its conf/ and user code keep running.

Each archive was made by pack.py from that release. None is ever made again.
"""

import json
import re
import shutil
import tarfile
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.harness import ROOT, Run, needs, needs_backend, python, sampled_on
from tests.release.pack import WRITTEN_IN, arithmetic
from tests.sweep.sweeping import Sweep

pytestmark = [pytest.mark.slow, pytest.mark.long]
exhaustive = pytest.mark.exhaustive
ROUNDING = 1e-5  # where the release ran on another kind of machine

IMPORT_ALL = """
import sys
from hydra.utils import get_object
for name in sys.argv[1:]:
    get_object(name)
"""


class Fork:
    """A fork of the release that has taken today's src/trainkeel, and kept all else."""

    def __init__(self, path, format, runs):
        """Unpacks the run folders whose names start with the pattern `runs`."""
        self.path = path
        with tarfile.open(Path(__file__).with_name(f"format{format}.tar.xz")) as archive:
            wanted = [m for m in archive if re.match(f"(?!runs/)|runs/{runs}", m.name)]
            archive.extractall(path, wanted, filter="data")
        for config in [*path.glob("runs/**/config.yaml"), *path.glob("runs/*/attempts/*.json")]:
            config.write_text(config.read_text().replace(str(WRITTEN_IN), str(path)))
        self.contents = json.loads((path / "contents.json").read_text())
        self.rounding = 0 if self.contents.get("arithmetic") == arithmetic() else ROUNDING

    def run(self, job, ending):
        given = self.contents["jobs"][job]
        overrides = [re.sub("=(examples|data|runs)/", rf"={self.path}/\1/", arg) for arg in given]
        return Run(self.path / "runs" / f"{job}-{ending}", *overrides)

    def python(self, *args):
        shutil.copytree(ROOT / "src" / "trainkeel", self.path / "src" / "trainkeel")
        return python(*args, cwd=self.path, env={"PYTHONPATH": str(self.path / "src")})


def jobs(*rows):
    return [
        pytest.param(job, *more, marks=[needs_backend(job.split("-")[0]), *marks])
        for job, *more, marks in rows
    ]


def assert_same_training(run, reference, rounding=ROUNDING):
    assert run.result["status"] == "finished"
    curves = run.curves
    assert {key: curves[key] for key in reference.curves} == pytest.approx(
        reference.curves, abs=rounding
    )
    best = {key: run.result["best"][key] for key in reference.result["best"]}
    assert best == pytest.approx(reference.result["best"], abs=rounding)
    for path in reference.dir.glob("*.safetensors"):
        ours, theirs = load_file(run.dir / path.name), load_file(path)
        assert ours.keys() == theirs.keys()
        for name in theirs:
            np.testing.assert_allclose(ours[name], theirs[name], 0, rounding, err_msg=name)


@pytest.mark.parametrize(
    ("job", "code"),
    jobs(
        ("jax", "today's", []),
        ("jax", "released", [exhaustive]),
        ("torch", "today's", [exhaustive]),  # the sweep's test continues one too
        ("torch-gan", "released", []),
        ("kauldron", "today's", []),
        ("kauldron", "released", [exhaustive]),
        ("kauldron-config", "today's", [exhaustive]),
    ),
)
def test_a_preempted_run_ends_as_the_release_would_have_ended_it(job, code, tmp_path):
    """`code` is whose conf/ and user package it runs with."""
    fork = Fork(tmp_path, 1, job)
    run = fork.run(job, "preempted")
    stopped_at = run.result["step"]
    before = run.curves if (run.dir / "metrics.jsonl").exists() else {}
    output = (fork.python if code == "released" else python)(*run.command()).output
    assert "Allowed change" not in output
    assert run.attempts[-1]["from_step"] == stopped_at > 0
    assert before.items() <= run.curves.items()
    assert_same_training(run, fork.run(job, "finished"))


@needs("pyarrow")
@pytest.mark.parametrize(
    ("job", "code"),
    jobs(
        ("jax", "released", []),
        ("jax-branch", "today's", [exhaustive]),
        ("torch", "released", []),
        ("torch-branch", "today's", []),
        ("kauldron", "today's", []),
        ("kauldron-config", "today's", []),
    ),
)
def test_a_killed_run_ends_on_the_bits_of_the_release(job, code, tmp_path):
    """These jobs read a table, and have hooks, frozen weights, clipping and microbatches."""
    fork = Fork(tmp_path, 2, f"{job}-(killed|finished)")
    run = fork.run(job, "killed")
    saved_at = run.checkpoints[-1]
    output = (fork.python if code == "released" else python)(*run.command()).output
    assert "Allowed change" not in output
    assert run.attempts[-1]["from_step"] == saved_at >= 10
    assert_same_training(run, fork.run(job, "finished"), fork.rounding)


@needs("pyarrow")
@sampled_on("torch")
def test_a_branch_from_a_released_run_is_the_one_that_the_release_made(backend, tmp_path):
    fork = Fork(tmp_path, 2, f"{backend}(-branch)?-finished")
    released = fork.run(f"{backend}-branch", "finished")
    branch = Run(fork.path / "branch", *released.overrides)
    branch.train()
    assert_same_training(branch, released, fork.rounding)


@needs("pyarrow")
@pytest.mark.parametrize(
    ("job", "format"),
    jobs(
        ("jax", 1, []),
        *[(job, 1, [exhaustive]) for job in ("torch", "kauldron", "kauldron-config")],
        *[(job, 2, []) for job in ("torch", "kauldron")],
        *[(job, 2, [exhaustive]) for job in ("jax", "jax-branch", "torch-branch")],
        ("kauldron-config", 2, [exhaustive]),
    ),
)
def test_a_finished_run_stays_finished_and_evaluates(job, format, tmp_path):
    fork = Fork(tmp_path, format, f"{job}-finished")
    run = fork.run(job, "finished")
    before = run.files()
    assert "already finished" in run.train().output
    assert run.files() == before
    found = run.evaluated("evaluator.batch_size=100")  # so that no stored result answers
    assert found["step"] == 20
    plain = {k: v for k, v in run.result["metrics"].items() if not k.startswith("eval/ema/")}
    assert {key: found["metrics"][key] for key in plain} == pytest.approx(plain, abs=ROUNDING)


@needs_backend("torch")
def test_a_half_done_sweep_finds_its_jobs(tmp_path):
    fork = Fork(tmp_path, 1, "(sweep|torch-finished)")
    sweep = Sweep(fork.path / "runs" / "sweep", *fork.contents["sweep"][1:-1])
    short, long = sweep.job("train.steps=10"), sweep.job("train.steps=20")
    before = short.files()
    sweep.run()
    assert sweep.record("train.steps=10")["status"] == "skipped" and short.files() == before
    assert [run.dir for run in sweep.runs] == [short.dir, long.dir]
    assert long.attempts[-1]["from_step"] == 13
    assert_same_training(long, fork.run("torch", "finished"))


@pytest.mark.parametrize("job", jobs(("jax", [exhaustive]), ("torch", [])))
def test_a_run_can_be_branched_replayed_and_compared(job, tmp_path):
    fork = Fork(tmp_path, 1, job)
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
@pytest.mark.parametrize(
    ("format", "name"),
    [
        *[(1, name) for name in ("jax-preempted", "torch-finished", "kauldron-finished", "sweep")],
        *[(2, name) for name in ("jax-branch-finished", "torch-killed", "kauldron-finished")],
    ],
)
def test_reports(format, name, tmp_path, capsys):
    from trainkeel.report.command import main

    folder = Fork(tmp_path, format, name).path / "runs" / name
    assert main([str(folder)]) == 0
    shown = capsys.readouterr().out + (folder / "report.html").read_text()
    for path in [*folder.glob("result.json"), *folder.glob("*/result.json")]:
        assert f"{Run(path.parent).result['best']['value']:.4g}"[:4] in shown


@needs("jax", "torch", "kauldron", "transformers", "pyarrow", "tensorboard")
def test_every_released_name_and_target_imports(tmp_path):
    names = set()
    for format in (1, 2):
        release = Fork(tmp_path / str(format), format, runs="$")
        text = "\n".join(path.read_text() for path in release.path.glob("conf/**/*.yaml"))
        targets = re.findall(r"_target_: ((?:trainkeel|starter)\.\S+)", text)
        names |= {
            name.replace("${backend.framework}", framework)
            for name in [*targets, *release.contents["names"]]
            for framework in ("jax", "torch")
        }
    if not find_spec("timm"):
        names.remove("starter.torch.image_classifier.from_timm")
    assert len(names) > 100
    (script := tmp_path / "import_all.py").write_text(IMPORT_ALL)
    python(script, *sorted(names), preload="kauldron")


LOAD = """
import sys, numpy as np, safetensors.numpy, trainkeel
run = trainkeel.load(sys.argv[1])
model, saved = run.model(), safetensors.numpy.load_file(run.path / "model.safetensors")
if run.config.backend.framework == "jax":
    from flax import nnx
    params = nnx.to_flat_state(nnx.state(model, nnx.Param))
    weights = {".".join(map(str, path)): param[...] for path, param in params}
else:
    weights = model.state_dict()
assert weights and all(np.array_equal(weights[name], saved[name]) for name in weights)
assert run.metrics().index[-1] == run.result["step"]
"""


@pytest.mark.parametrize(
    ("job", "format"), jobs(("jax", 1, []), ("torch", 2, []), ("kauldron", 2, [exhaustive]))
)
def test_python_loads_a_finished_run_and_writes_nothing(job, format, tmp_path):
    run = Fork(tmp_path, format, f"{job}-finished").run(job, "finished")
    (script := tmp_path / "load.py").write_text(LOAD)
    before = run.files()
    python(script, run.dir, preload=job)
    assert run.files() == before
