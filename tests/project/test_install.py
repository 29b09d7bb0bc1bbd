"""Real installs, each in a new virtual environment."""

import os
import re
import shlex
import shutil
import sys
import tomllib
import zipfile

import pytest

from tests.harness import ROOT, TINY, Run
from tests.project.checkouts import Checkout
from trainkeel.base.faults import Fault

pytestmark = [pytest.mark.install, pytest.mark.timeout(3600)]


@pytest.fixture
def elsewhere(tmp_path):
    """A folder outside the checkout, with an empty environment."""
    folder = Checkout(tmp_path)
    folder.run(os.environ.get("PYTHON", sys.executable), "-m", "venv", "env")
    return folder


def install_and_train(folder, checkout, what, name):
    constraints = checkout.path / "constraints.txt"
    folder.run("env/bin/pip", "install", "--no-compile", "-c", constraints, what, deadline=1800)
    moved = checkout.path.rename(folder.path / "moved away")
    script = f"import trainkeel; print(trainkeel.train('run.dir={name}', 'train.steps=50').result)"
    assert "'status': 'finished'" in folder.run("env/bin/python", "-c", script)
    moved.rename(checkout.path)
    return Run(folder.path / name)


def test_the_wheel_and_an_install_from_git_train(checkout, elsewhere):
    checkout.write("conf/local/default.yaml", "# @package _global_\nseed: 7\n")
    elsewhere.run("env/bin/pip", "wheel", "--no-deps", "--wheel-dir=dist", checkout.path)
    (wheel,) = elsewhere.path.glob("dist/*.whl")
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if "/conf/" in name}
    shared = set(checkout.files("conf")) - {"conf/local/default.yaml"}
    assert packed == {f"trainkeel/{name}" for name in shared}
    assert install_and_train(elsewhere, checkout, wheel, "first").result["step"] == 50
    assert "eval/loss" in elsewhere.run("env/bin/trainkeel", "eval", "run.dir=first")

    elsewhere.run("env/bin/pip", "uninstall", "--yes", "trainkeel")
    run = install_and_train(elsewhere, checkout, f"git+{checkout.path.as_uri()}", "second")
    assert run.attempts[0]["trainkeel_commit"] == checkout.head


# Between them, these use each library that has a lower bound.
AT_THE_BOUNDS = """
config/test_build.py config/test_errors.py config/test_secrets.py data/readers/test_table.py
data/readers/test_arrays.py backends optimizers test_init_from.py remote/test_remote.py
loggers/test_trackers.py starter/data/test_chat.py starter/test_lora.py starter/test_classifiers.py
sweep/test_multirun.py contract/test_processes.py services/test_s3.py
"""


def test_the_lowest_versions_that_pyproject_allows(checkout, elsewhere):
    """Run it with PYTHON=python3.11, as some of them have no build for a later Python."""
    project = tomllib.loads(checkout.read("pyproject.toml"))["project"]
    extras = project["optional-dependencies"]
    extras = {name: extras[name] for name in extras.keys() - {"bench", "cuda", "cuda12", "tpu"}}
    required = "\n".join(sum(extras.values(), project["dependencies"]))
    bounds = re.findall(r"([\w-]+)>=([\d.]+)", required)
    assert {"fsspec", "optuna", "torch"} <= dict(bounds).keys()
    elsewhere.write("lowest.txt", "".join(f"{name}=={version}\n" for name, version in bounds))
    what = f"{checkout.path}[{','.join(extras)}]"
    elsewhere.run("env/bin/pip", "install", "-c", "lowest.txt", "-e", what, deadline=1500)
    tests = [f"tests/{name}" for name in AT_THE_BOUNDS.split()]
    python = elsewhere.path / "env/bin/python"
    checkout.run(python, "-m", "pytest", "-m", "not exhaustive", *tests, deadline=2000)


def test_the_lowest_torch_has_what_we_call_and_trains_on_several_ranks(checkout):
    project = tomllib.loads(checkout.read("pyproject.toml"))["project"]
    (lowest,) = [bound.replace(">=", "==") for bound in project["optional-dependencies"]["torch"]]
    checkout.borrow_packages()
    try:
        checkout.run(".venv/bin/pip", "install", "--no-compile", lowest, deadline=1500)
        version = checkout.run(".venv/bin/python", "tests/project/torch_names.py")
        assert f"torch {lowest.partition('==')[2]}" in version
        tests = [f"tests/backends/torch/test_{name}.py" for name in ("ranks", "dcp", "update")]
        checkout.run(".venv/bin/python", "-m", "pytest", "-m", "not exhaustive", *tests)
    finally:
        shutil.rmtree(checkout.path / ".venv")  # CUDA's libraries take gigabytes


@pytest.mark.parametrize("keep", ["jax", "torch"])
def test_a_fork_needs_no_other_set_up(keep, checkout):
    checkout.fork(keep).run("make", "train", "ARGS=run.dir=runs/first", deadline=1800)
    assert Run(checkout.path / "runs/first").result["metrics"]["eval/accuracy"] >= 0.96
    checkout.run(".venv/bin/trainkeel", "report", "runs/first")
    assert " 2 passed in " in checkout.run("make", "lint", "test", deadline=1800)


STOPPED = Fault("SIGTERM", "step", 25).environment()


def test_a_fork_takes_an_update_and_continues_its_run(checkout, tmp_path):
    fork, first = checkout.clone(tmp_path / "the fork").fork("torch"), checkout.head
    fork.borrow_packages()
    run, whole = (Run(fork.path / "runs" / name, *TINY) for name in ("stopped", "whole"))
    fork.run("make", "train", f"ARGS={shlex.join(whole.command()[1:])}")
    fork.run(".venv/bin/python", *run.command(), env=STOPPED, code=75)
    fork.run(".venv/bin/trainkeel", "copy", "model=cnn")
    assert " 4 passed in " in fork.run("make", "test")
    fork.commit("Copy the CNN")

    checkout.append("src/trainkeel/cli.py", "print('A fix from upstream')\n")
    checkout.append("CHANGELOG.md", "\n## Upgrade steps\n\nFeed the cat.\n")
    checkout.commit("A fix")
    assert "Feed the cat." in fork.run("make", "update")
    assert fork.run("git", "status", "--short") == " M pyproject.toml\n"
    assert "A fix from upstream" in fork.run(".venv/bin/python", *run.command())
    run.assert_equals(whole)
    assert [each["trainkeel_commit"] for each in run.attempts] == [first, checkout.head]
    assert run.attempts[-1]["git_commit"] == fork.head


def test_the_packages_follow_a_failed_update_and_vendoring(checkout, tmp_path):
    fork = checkout.clone(tmp_path / "fork").fork("jax")
    fork.borrow_packages()
    fork.run("make", "setup")
    checkout.append("src/trainkeel/cli.py", "raise SystemExit('broken')\n")
    checkout.commit("A fault")
    assert "Nothing was changed" in fork.run("make", "update", code=2)
    assert fork.run("git", "status", "--short") == ""
    fork.run(".venv/bin/trainkeel", "--help")

    fork.run("make", "vendor")
    fork.append("src/trainkeel/cli.py", "print('My own change')\n")
    assert "My own change" in fork.run(".venv/bin/trainkeel", "train", "model=cnn", *TINY)


def test_a_fork_of_the_last_release_is_upgraded_and_continues_its_run(tmp_path):
    here = Checkout(ROOT)
    if "commit" not in here.run("git", "cat-file", "-t", "7ef0ca3", code=None):
        pytest.skip("needs the history")
    new = here.clone(tmp_path / "new")
    old = new.clone(tmp_path / "old")
    old.run("git", "checkout", "--quiet", "-B", "mine", "7ef0ca3")
    old.fork("torch").borrow_environment()
    model = old.read("src/myproject/torch/cnn.py").replace("relu", "tanh")
    own = {
        "src/myproject/torch/mine.py": model,
        "conf/model/mine.yaml": old.read("conf/model/cnn.yaml").replace(".cnn.", ".mine."),
        "conf/schedule/cosine.yaml": old.read("conf/schedule/cosine.yaml") + "# mine\n",
    }
    for name, text in own.items():
        old.write(name, text)
    old.write("pyproject.toml", old.read("pyproject.toml").replace('"tqdm",', '"tqdm", "rich",'))
    old.commit("My model")
    job = ("model=mine", "hooks=plateau", *TINY)
    run, whole = (Run(old.path / "runs" / name, *job) for name in ("stopped", "whole"))
    old.run(".venv/bin/python", *whole.command())
    old.run(".venv/bin/python", *run.command(), env=STOPPED, code=75)

    old.run(sys.executable, new.path / "tools/upgrade_fork.py")
    assert {name: old.read(name) for name in own} == own
    assert len(old.run("git", "ls-files").split()) <= 50 and '"rich"' in old.read("pyproject.toml")
    old.run("make", "train", f"ARGS={shlex.join(run.command()[1:])}")
    assert (run.attempts[-1]["from_step"], run.attempts[-1]["trainkeel_commit"]) == (25, new.head)
    run.assert_equals(whole)
