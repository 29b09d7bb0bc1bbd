"""Pruned sweeps that train, against the same jobs run alone."""

import shlex

import pytest
import yaml

from tests.harness import PLAIN, ROOT, Run, needs, needs_backend, python, strict_json, tiny
from tests.sweep.sweeping import Sweep, frozen
from trainkeel.base.faults import Fault
from trainkeel.base.files import try_lock

pytestmark = pytest.mark.slow

RATES = "optimizer.lr=1e-5,0.01,0.0001,0.001"  # a higher one is better
PRUNED = (*PLAIN, RATES, "sweep.prune_at=[13,20]")  # only the second is an evaluation step


def decisions(sweep):
    return strict_json((sweep.dir / "sweep.json").read_text())["decisions"]


def ends(sweep, key="optimizer.lr"):
    """Each job's status and step, by its value of that key."""
    found = {}
    for record in sweep.records.values():
        result = Run(record["folder"]).result
        value = dict(override.split("=") for override in record["overrides"])[key]
        found[value] = result["status"], result["step"]
    return found


EXPECTED = {
    "1e-05": ("pruned", 13),
    "0.0001": ("pruned", 13),
    "0.001": ("pruned", 20),
    "0.01": ("finished", 40),
}


@pytest.fixture(scope="module")
def pruned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pruned")
    sweep = Sweep(folder / "sweep", *PRUNED, f"run.remote={folder}/bucket")
    return sweep, sweep.run().output


def test_a_survivor_ends_as_it_would_alone(pruned, shared_run):
    sweep, output = pruned
    assert ends(sweep) == EXPECTED
    survivor = sweep.job("optimizer.lr=0.01")
    survivor.assert_equals(shared_run(*PLAIN, "optimizer.lr=0.01"))
    assert [attempt["from_step"] for attempt in survivor.attempts] == [0, 13, 20]
    assert "sweep" not in yaml.safe_load((survivor.dir / "config.yaml").read_text())
    assert output[output.index("\n#  optimizer.lr") :].count(" pruned ") == 3
    assert "To continue" not in output


def test_a_step_between_evaluations_is_scored_with_its_own_weights(pruned, shared_run):
    sweep, _ = pruned
    evaluated = shared_run(*PLAIN, "optimizer.lr=0.01", "evaluator.every=13")
    name = sweep.record("optimizer.lr=0.01")["name"]
    assert decisions(sweep)["13"][name] == {"value": evaluated.curve("eval/loss")[13], "kept": True}


def test_a_repeat_starts_nothing_and_an_empty_disk_gets_the_same_from_the_remote(pruned, tmp_path):
    sweep, _ = pruned
    before = decisions(sweep), [run.files() for run in sweep.runs]
    assert "Launching" not in sweep.run().output
    assert (decisions(sweep), [run.files() for run in sweep.runs]) == before
    elsewhere = Sweep(tmp_path, *sweep.overrides)
    assert "Resuming" not in elsewhere.run().output
    assert ends(elsewhere) == EXPECTED and decisions(elsewhere) == before[0]


@pytest.mark.parametrize(
    "launcher",
    [
        pytest.param((), id="basic", marks=pytest.mark.exhaustive),
        pytest.param(
            ("hydra/launcher=joblib", "hydra.launcher.n_jobs=2"),
            id="joblib",
            marks=needs("hydra_plugins.hydra_joblib_launcher"),
        ),
    ],
)
def test_a_killed_sweep_goes_on_and_a_pruned_job_can_by_hand(tmp_path, shared_run, launcher):
    sweep = Sweep(tmp_path, *PLAIN, "optimizer.lr=0.001,0.01", "sweep.prune_at=[20]")
    with sweep.start(*launcher, fault=Fault("SIGSTOP", "step", 35), own_session=True) as process:
        process.until(lambda: frozen(process.descendants()))
    before = decisions(sweep)
    sweep.run()
    assert decisions(sweep) == before
    assert ends(sweep) == {"0.001": ("pruned", 20), "0.01": ("finished", 40)}
    sweep.job("optimizer.lr=0.01").assert_equals(shared_run(*PLAIN, "optimizer.lr=0.01"))

    job = sweep.job("optimizer.lr=0.001")
    python(*shlex.split(job.attempts[-1]["command"])[1:], f"run.dir={job.dir}")
    job.assert_equals(shared_run(*PLAIN, "optimizer.lr=0.001"))
    assert "Launching" not in sweep.run().output
    assert decisions(sweep) == before and job.result["status"] == "finished"


def test_a_job_that_never_paused_is_ranked_by_its_curve_and_a_busy_one_is_waited_for(tmp_path):
    sweep = Sweep(tmp_path, *PLAIN)
    sweep.run("optimizer.lr=0.001")
    sweep.run("optimizer.lr=0.0001,0.001", "sweep.prune_at=[30]")
    old, new = (sweep.job(f"optimizer.lr={lr}") for lr in (0.001, 0.0001))
    assert decisions(sweep)["30"][old.dir.name]["value"] == old.curve("eval/loss")[20]
    assert new.result["status"] == "pruned"
    with try_lock(new.dir / ".lock"):
        output = sweep.run("optimizer.lr=0.0001,0.001", "sweep.prune_at=[35]", code=1).output
    assert "Nothing is pruned at step 35" in output and "35" not in decisions(sweep)


def test_failed_short_and_stopped_jobs_under_a_monitor_to_maximise(tmp_path):
    rates, lengths = "optimizer.lr=1e308,0.0001,0.01,-1,1e-5", "train.steps=40,40,40,40,10"
    keys = "sweep.zip=[optimizer.lr,train.steps]", "sweep.prune_at=15", "sweep.keep=0.2"
    sweep = Sweep(tmp_path, *PLAIN, rates, lengths, *keys, "train.monitor=eval/accuracy")
    stop = Fault("SIGTERM", "step", 12, marker=str(tmp_path / ".stopped"))
    assert "Nothing is pruned at step 15" in sweep.run(fault=stop, code=1).output
    assert decisions(sweep) == {}
    sweep.run(code=1)
    found = [sweep.record(f"optimizer.lr={lr}")["status"] for lr in (1e308, 0.0001, 0.01, -1, 1e-5)]
    assert found == ["failed", "pruned", "finished", "failed", "skipped"]


@pytest.mark.parametrize(
    ("backend", "more"),
    [
        pytest.param("jax", ("train.data_on_device=true",), marks=needs_backend("jax")),
        pytest.param("plain", ("cluster.processes=2",), marks=pytest.mark.exhaustive),
        *(
            pytest.param(name, more, marks=[needs_backend(name), pytest.mark.exhaustive])
            for name, more in [
                ("torch", ("hooks=[ema,plateau]",)),
                ("jax", ("backend.steps_per_call=4", "hooks=ema")),
                ("kauldron", ()),
            ]
        ),
    ],
)
def test_a_pause_changes_no_bit(tmp_path, shared_run, backend, more):
    sweep = Sweep(tmp_path, *tiny(backend), *more, "sweep.prune_at=[17]")
    sweep.run()
    (run,) = sweep.runs
    assert [attempt["from_step"] for attempt in run.attempts] == [0, 17]
    run.assert_equals(shared_run(*tiny(backend), *more))


@needs_backend("kauldron")
@pytest.mark.exhaustive
def test_a_kauldron_config_pauses_between_its_evaluations(tmp_path):
    file = ROOT / "tests/backends/kauldron/sample_config.py"
    job = ("backend=kauldron", f"backend.config={file}", "train.steps=20")
    sweep, alone = Sweep(tmp_path / "sweep", *job), Run(tmp_path / "alone", *job)
    sweep.run("sweep.prune_at=[7]")
    alone.train()
    (run,) = sweep.runs
    run.assert_equals(alone)
    assert run.result["pauses"]["7"]["step"] == 7
