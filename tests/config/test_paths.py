"""A relative path means what it meant when the run began, from whichever folder it goes on."""

import shlex
import shutil

import numpy as np
import pytest

from tests.harness import PLAIN, ROOT, Run, python, strict_json
from trainkeel.base.faults import Fault
from trainkeel.config.keys import differences, flatten
from trainkeel.config.paths import anchor_for_training

TRAIN, EVAL = ROOT / "train.py", ROOT / "eval.py"
JOB = (*PLAIN, "data=arrays", "data.path=data/a.npz")
STOP = Fault("SIGTERM", "step", 22).environment()


def project(folder, seed):
    rng = np.random.default_rng(seed)
    arrays = {f"{part}_inputs": rng.normal(size=(64, 5)).astype("f4") for part in ("train", "eval")}
    arrays |= {f"{part}_labels": rng.integers(3, size=64) for part in ("train", "eval")}
    (folder / "data").mkdir(parents=True)
    np.savez(folder / "data" / "a.npz", **arrays)
    return folder


@pytest.fixture
def home(tmp_path):
    return project(tmp_path / "home", seed=0)


@pytest.mark.parametrize(
    ("key", "typed", "absolute"),
    [
        ("data.path", ["data/a.npz", "/b"], ["HOME/data/a.npz", "/b"]),
        ("data.path", "data/*.npz", "HOME/data/*.npz"),
        ("data.eval_path", "./data/", "HOME/data/"),
        ("data.train.path", "data", "HOME/data"),
        ("data.tokenizer", "data", "HOME/data"),
        ("model.name", "saved", "HOME/saved"),
        ("run.init_from", "../home/data", "HOME/data"),
        ("run.remote", "backup", "HOME/backup"),
        ("run.remote", "file://backup", "file://HOME/backup"),
        ("backend.config", "saved/kd.py:nnx", "HOME/saved/kd.py:nnx"),
        ("backend.compile_cache", "cache", "HOME/cache"),
        *[("run.remote", url, url) for url in ("s3://bucket/run", "~/backup")],
        *[(key, "org/name", "org/name") for key in ("data.path", "data.tokenizer", "model.name")],
        ("model.name", "data", "data"),  # no model is saved there
        ("data.label", "data", "data"),
    ],
)
def test_what_is_made_absolute(key, typed, absolute, home, monkeypatch):
    (home / "saved").mkdir()
    for name in ("config.json", "kd.py"):
        (home / "saved" / name).touch()
    monkeypatch.chdir(home)
    node = typed
    for name in reversed(key.split(".")):
        node = {name: node}
    anchored = flatten(anchor_for_training({"run": {}} | node, {}))
    assert repr(anchored[key]).replace(str(home), "HOME") == repr(absolute)
    if not str(typed).startswith("file:"):
        assert differences({key: typed}, anchored) == {}  # as the release saved it


@pytest.mark.slow
def test_a_run_goes_on_and_is_evaluated_from_another_folder(home, tmp_path):
    other = project(tmp_path / "other", seed=1)  # with other data under the same name
    python(TRAIN, *JOB, "run.dir=whole", cwd=home)
    job = (*JOB, "run.remote=backup", "run.init_from=whole", "+vars.none=null")
    job += ("train.clip_norm=${vars.none}",)
    python(TRAIN, *job, "run.dir=straight", "run.remote=null", cwd=home)
    stopped = python(TRAIN, *job, "run.dir=run", cwd=home, env=STOP, code=75)
    again = Fault("SIGTERM", "step", 31).environment()
    output = python(TRAIN, *job, f"run.dir={home}/run", cwd=other, env=again, code=75).output
    assert f"data.path means {home}/data/a.npz" in output
    printed = shlex.split(stopped.output.splitlines()[-1])
    assert "change" not in python(*printed[1:], cwd=other).output
    run = Run(home / "run")
    run.assert_equals(Run(home / "straight"))
    assert Run(home / "backup").result["status"] == "finished"

    def scored(*more):
        python(EVAL, "run.dir=../home/run", "output=out.json", *more, cwd=other)
        return strict_json((other / "out.json").read_text())["metrics"]

    assert scored() == run.result["metrics"] != scored("data.path=data/a.npz")
    assert {path.name for path in other.iterdir()} == {"data", "out.json"}


@pytest.mark.slow
@pytest.mark.parametrize("released", [False, True])
def test_a_project_that_has_moved(released, home, tmp_path):
    python(TRAIN, *JOB, "run.dir=first", cwd=home)
    job = (TRAIN, *JOB, "run.init_from=first", "run.dir=run")
    python(*job, cwd=home, env=STOP, code=75)
    if released:
        saved = home / "run" / "config.yaml"
        text = saved.read_text().replace(f"  paths_from: {home}\n", "").replace(f"{home}/", "")
        assert "path: data/a.npz" in text and str(home) not in text
        saved.write_text(text)
    moved = shutil.move(home, tmp_path / "moved")
    assert "Step 22" in python(EVAL, "run.dir=run", cwd=moved).output
    output = python(*job, cwd=moved).output
    assert "Resuming from step 22" in output and "change" not in output


@pytest.mark.slow
def test_a_sweep_goes_on_from_another_folder(home, tmp_path):
    other = project(tmp_path / "other", seed=1)
    sweep = (TRAIN, "-m", *JOB, f"hydra.sweep.dir={home}/sweep")
    python(*sweep, "checkpointer.keep=1", cwd=home)
    assert "skipped" in python(*sweep, "checkpointer.keep=1,2", cwd=other).output
    first, second = (Run(path.parent) for path in home.glob("sweep/*/result.json"))
    first.assert_equals(second)
