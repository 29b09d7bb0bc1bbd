"""What every file in conf/model/ inherits, on each of this project's backends that has the model.

A model is tried with the default task and data. One that needs others says so in a comment in its
YAML file, as in `# tests: experiment=text data.seq_len=16`. One whose training loss needn't fall,
as in a GAN, names another curve: `# falls: eval/distance`.
"""

import json
import os
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import yaml

from trainkeel.base.faults import Fault

ROOT = Path(__file__).resolve().parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["tool"]["trainkeel"]
FRAMEWORKS = {name: "jax" if name == "kauldron" else name for name in PROJECT["backends"]}
STOP_AT = 11
ONE_BATCH = (
    *("train.overfit=true", "train.steps=30", "train.epochs=null", "train.batch_size=16"),
    *("train.log_every=3", "schedule.warmup_steps=2", "evaluator.batch_size=16"),
    *("cluster.device=cpu", "logger=none"),
)


def backends_of(model):
    """Returns those that it is written for, or all if its target is nowhere to be found."""
    target = model.get("_target_", "")
    if named := {"jax", "torch"} & {model.get("_framework_"), *target.split(".")}:
        return [name for name in FRAMEWORKS if FRAMEWORKS[name] in named] or sorted(named)

    def is_written(backend):
        *module, _ = target.replace("${backend.framework}", FRAMEWORKS[backend]).split(".")
        path = ROOT.joinpath("src", *module)
        return path.is_dir() or path.with_suffix(".py").is_file()

    return list(filter(is_written, FRAMEWORKS)) or list(FRAMEWORKS)


def comment(text, name):
    return shlex.split(" ".join(re.findall(rf"(?m)^# {name}:(.*)", text)))


def cases():
    for path in sorted(ROOT.glob("conf/model/**/*.yaml")):
        name = path.relative_to(ROOT / "conf" / "model").with_suffix("")
        text = path.read_text("utf-8-sig")
        (curve,) = comment(text, "falls") or ["train/loss"]
        for backend in backends_of(yaml.safe_load(text) or {}):
            overrides = (f"backend={backend}", f"model={name}", *ONE_BATCH, *comment(text, "tests"))
            yield pytest.param((overrides, curve), id=f"{name}-{backend}")


def train(folder, overrides, curve, stop_at=None):
    """Trains or continues the run in `folder`, and returns that curve by step."""
    env = os.environ | {"OMP_NUM_THREADS": "1"}  # tests run side by side
    env |= Fault("SIGTERM", "step", stop_at).environment() if stop_at else {}
    command = [sys.executable, "train.py", *overrides, f"run.dir={folder}"]
    assert subprocess.call(command, cwd=ROOT, env=env, timeout=900) == (75 if stop_at else 0)
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return {row["step"]: row[curve] for row in rows if curve in row}


@pytest.fixture(scope="module", params=list(cases()))
def finished(request, tmp_path_factory):
    """A run that was never stopped: its overrides and curve's name, its folder and its curve."""
    folder = tmp_path_factory.mktemp("whole") / "run"
    return request.param, folder, train(folder, *request.param)


def test_the_loss_falls_on_one_batch(finished):
    *_, curve = finished
    first, *_, last = curve.values()
    assert last < first - 0.1 * abs(first), "Do gradients reach the model's parameters?"


def test_a_seed_repeats_and_resume_is_exact(finished, tmp_path):
    (job, whole, curve), again = finished, tmp_path / "run"
    start = train(again, *job, stop_at=STOP_AT)
    assert start and start.items() <= curve.items(), (
        "The same seed gave other losses. Does the model draw from a generator with no seed?"
    )
    assert train(again, *job) == curve, (
        "The run differs after a resume. Does the model keep state outside its parameters and "
        "buffers?"
    )
    assert (again / "model.safetensors").read_bytes() == (whole / "model.safetensors").read_bytes()
