"""Sweeps that train, against the same jobs run alone."""

import os
import shutil
import signal
import time

import psutil
import pytest
import yaml

from tests.harness import PLAIN, ROOT, TINY, needs, needs_backend, python, strict_json, tiny
from tests.sweep.sweeping import Sweep, frozen, status
from trainkeel.base.faults import Fault

pytestmark = pytest.mark.slow

JOBLIB = ("hydra/launcher=joblib", "hydra.launcher.n_jobs=2")
needs_joblib = needs("hydra_plugins.hydra_joblib_launcher")


def assert_all_end(processes):
    deadline = time.monotonic() + 30
    while alive := [p for p in processes if status(p) != psutil.STATUS_ZOMBIE]:
        assert time.monotonic() < deadline, alive
        time.sleep(0.1)


@needs_backend("jax")
@needs_backend("torch")
@pytest.mark.parametrize(
    ("seeds", "cluster", "launcher"),
    [
        pytest.param([0], (), (), id="two jobs"),
        pytest.param(
            [0, 1],
            ("cluster.processes=2",),
            JOBLIB,
            id="four jobs",
            marks=[pytest.mark.exhaustive, needs_joblib],
        ),
    ],
)
def test_a_killed_sweep_continues_to_the_same_bits(tmp_path, shared_run, seeds, cluster, launcher):
    sweep = Sweep(tmp_path, *TINY, *cluster, *launcher)
    fault = Fault("SIGSTOP", "step", 25)
    values = ",".join(map(str, seeds))
    with sweep.start("backend=jax,torch", f"seed={values}", fault=fault) as process:
        process.until(lambda: frozen(process.descendants()))
        descendants = process.descendants()
        process.popen.kill()  # only the sweeper: the rest must follow by themselves
        assert_all_end(descendants)
    assert {run.result["status"] for run in sweep.runs} == {"running"}

    sweep.run(f"seed={values[::-1]}", "backend=torch,jax")
    assert len(sweep.runs) == 2 * len(seeds)
    assert any(run.attempts[-1]["from_step"] for run in sweep.runs)
    for backend in ("jax", "torch"):
        for seed in seeds:
            alone = (*tiny(backend), *cluster, *([f"seed={seed}"] if seed else []))
            job = sweep.job(f"backend={backend}", f"seed={seed}")
            job.assert_equals(shared_run(*alone))


@pytest.fixture(scope="module")
def half_failed(tmp_path_factory):
    """One job has a bad config, one diverges, and two are sound."""
    sweep = Sweep(tmp_path_factory.mktemp("sweep"), *PLAIN)
    return sweep, sweep.run("optimizer.lr=-1,0.1,1e308,0.2", code=1).output


def test_failed_jobs_are_reported_and_the_others_finish(half_failed):
    sweep, output = half_failed
    codes = [sweep.record(f"optimizer.lr={lr}")["exit_code"] for lr in (-1, 0.1, 1e308, 0.2)]
    assert codes == [2, 0, 1, 0]
    summary = output[output.index("\n#  optimizer.lr") :]
    assert "optimizer.lr=-1 isn't allowed" in summary
    assert "not finite" in summary
    assert not sweep.job("optimizer.lr=-1").dir.exists()
    for lr in (0.1, 0.2):
        job = sweep.job(f"optimizer.lr={lr}")
        assert job.result["status"] == "finished"
        (row,) = [line for line in summary.splitlines() if line.endswith(job.dir.name)]
        best = min(job.curve("eval/loss").values())
        assert row.split()[1:4] == [str(lr), "finished", f"{best:.5g}"]


def test_finished_jobs_are_skipped_when_values_are_added_or_reordered(half_failed):
    first, _ = half_failed
    before = [first.job(f"optimizer.lr={lr}").files() for lr in (0.1, 0.2)]
    sweep = Sweep(first.dir, "optimizer.lr=2e-1,-2,0.1", *reversed(first.overrides))
    output = sweep.run(code=1).output
    assert output.count("skipped") == 2 and "optimizer.lr=-2 isn't allowed" in output
    assert [sweep.job(f"optimizer.lr={lr}").files() for lr in (0.1, 0.2)] == before


def test_eval_sweeps_write_one_file_for_each_job(half_failed, tmp_path):
    runs = [half_failed[0].job(f"optimizer.lr={lr}") for lr in (0.1, 0.2)]
    folders = ",".join(str(run.dir) for run in runs)
    sweep = Sweep(tmp_path / "sweep", f"run.dir={folders}", script="eval.py")
    sweep.run(f"output={tmp_path}/out.json")
    for run in runs:
        name = sweep.record(f"run.dir={run.dir}")["name"]
        written = strict_json((tmp_path / f"out.{name}.json").read_text())
        assert written["metrics"]["eval/loss"] == pytest.approx(run.result["metrics"]["eval/loss"])


@pytest.mark.parametrize(
    ("launcher", "running"),
    [
        pytest.param((), 1, id="basic"),
        pytest.param(JOBLIB, 2, id="joblib", marks=[needs_joblib, pytest.mark.exhaustive]),
        pytest.param((*JOBLIB, "hydra.launcher.n_jobs=4"), 3, id="idle worker", marks=needs_joblib),
    ],
)
def test_ctrl_c_saves_the_running_jobs_and_starts_no_more(tmp_path, launcher, running):
    endless = ("train.steps=1000000", "checkpointer.every=null", "evaluator.every=null")
    sweep = Sweep(tmp_path, *PLAIN, *endless, "seed=0,1,2", *launcher)
    with sweep.start(own_session=True) as process:
        process.until(lambda: len(sweep.runs) == running)
        os.killpg(process.popen.pid, signal.SIGINT)  # as a terminal does
        process.wait(75)
    assert len(sweep.runs) == running
    for run in sweep.runs:
        assert run.result["status"] == "preempted"
        assert run.checkpoints == [run.result["step"]]
    assert process.output.count("not started") == 3 - running
    assert "To continue the sweep" in process.output


@needs("optuna")
@pytest.mark.parametrize(
    ("monitor", "best"),
    [("eval/accuracy", max), pytest.param("eval/loss", min, marks=pytest.mark.exhaustive)],
)
def test_optuna_saves_the_best_parameters_and_a_second_start_trains_nothing(
    tmp_path, monitor, best
):
    search = ("hparams_search=optuna", "hydra.sweeper.n_trials=2", f"train.monitor={monitor}")
    args = ("train.py", *PLAIN, *search, f"hydra.sweep.dir={tmp_path}")
    python(*args)
    runs = Sweep(tmp_path).runs
    scores = {best(run.curve(monitor).values()): run for run in runs}
    assert len(scores) == 2
    found = yaml.safe_load((tmp_path / "optimization_results.yaml").read_text())
    config = yaml.safe_load((scores[best(scores)].dir / "config.yaml").read_text())
    assert found["best_value"] == best(scores)
    assert found["best_params"]["optimizer.lr"] == config["optimizer"]["lr"]
    assert python(*args).output.count("skipped") == 2


@needs("optuna")
def test_a_search_in_the_wrong_direction_stops_after_one_trial(tmp_path):
    sweep = Sweep(tmp_path, *PLAIN, "hparams_search=optuna", "hydra.sweeper.direction=maximize")
    output = sweep.run("hydra/sweeper/sampler=random", code=2).output
    assert "Set hydra.sweeper.direction=minimize" in output
    assert len(sweep.runs) == 1


@needs_joblib
def test_jobs_side_by_side_have_their_own_remote_and_the_threads_they_would_alone(
    tmp_path, monkeypatch
):
    monkeypatch.delenv("MKL_NUM_THREADS", raising=False)
    sweep = Sweep(tmp_path / "sweep", *PLAIN, *JOBLIB, "seed=0,1", f"run.remote={tmp_path}/bucket")
    with sweep.start() as process:
        process.until(lambda: list(sweep.dir.glob("*/.lock")))
        worker = next(p for p in process.descendants() if "trainkeel.launch.worker" in p.cmdline())
        assert "MKL_NUM_THREADS" not in worker.environ()
        assert worker.environ()["OMP_NUM_THREADS"] == "1"  # the user's own
        process.wait()
    assert len(sweep.runs) == 2
    for run in sweep.runs:
        copy = tmp_path / "bucket" / run.dir.name / "model.safetensors"
        assert copy.read_bytes() == (run.dir / "model.safetensors").read_bytes()


def test_a_repeat_starts_no_job_until_its_code_or_config_has_changed(tmp_path):
    (tmp_path / "own.py").write_text("from tests.samples.plain import Softmax\n")
    conf = shutil.copytree(ROOT / "tests/samples/conf", tmp_path / "conf")
    job = (f"--config-dir={conf}", *PLAIN[1:], "task._target_=own.Softmax", "seed=1")
    sweep = Sweep(tmp_path / "sweep", *job, "hydra.sweep.subdir=${hydra.job.num}")
    env = {"PYTHONPATH": os.pathsep.join(map(str, (tmp_path, ROOT / "src", ROOT)))}
    sweep.run(env=env)
    (tmp_path / "own.py").write_text("from tests.samples.plain import Softmax  # edited\n")
    output = sweep.run("seed=1,2", env=env).output
    assert "Launching 1 jobs" in output and "from before a change to own.py" in output
    assert [sweep.record(f"seed={seed}")["name"] for seed in (1, 2)] == ["0", "1"]
    with (conf / "experiment/plain.yaml").open("a") as file:
        file.write("train:\n  clip_norm: 1.0\n")
    assert "train.clip_norm: None -> 1.0" in sweep.run(env=env, code=2).output


@needs("submitit")
@pytest.mark.exhaustive
def test_submitit_s_local_tasks_are_the_ranks_of_one_job(tmp_path, shared_run):
    sweep = Sweep(tmp_path, *TINY, "hydra/launcher=submitit_local")
    sweep.run("hydra.launcher.tasks_per_node=2")
    (job,) = sweep.runs
    job.assert_equals(shared_run(*tiny("jax"), "cluster.processes=2"))
