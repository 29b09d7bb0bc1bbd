"""What the commands say and do before any job has a process."""

import shutil

import pytest
import yaml

from tests.harness import PLAIN, ROOT, Run, python
from tests.sweep.sweeping import Sweep


@pytest.mark.parametrize(
    ("script", "expected"),
    [("train.py", "batch_size: 128 # global"), ("eval.py", "checkpoint: last # or best")],
)
def test_help_explains_the_keys_and_lists_the_groups(script, expected):
    output = python(script, "--help").output
    assert expected in output
    assert "evaluator: checkpointed, none, standard" in output
    assert "defaults:" not in output


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["run.dir=a", "hydra.run.dir=b"], "mean the same"),
        (["seed=0,1"], "Add -m to sweep"),
        (["hydra/launcher=slurm"], "only with -m"),
        (["seed=0,1", "-m", "optimizer.rl=1,2"], "Did you mean optimizer.lr?"),
        (["sweep.prune_at=[10]"], "Add -m, or leave it out"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing(tmp_path, args, message):
    if "hydra/launcher=slurm" in args:
        pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    (line,) = python(ROOT / "train.py", *args, code=2, cwd=tmp_path).output.splitlines()
    assert message in line
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("script", "args"),
    [
        ("train.py", ["-m", "seed=0,1", "run.remote=file://me:hid/den@/a"]),
        ("train.py", ["-m", "run.remote=a,file://me:hid/den@/b"]),
        ("eval.py", ["run.remote=file://me:hid/den@/a"]),
    ],
)
def test_a_password_in_the_remote_is_neither_printed_nor_saved(tmp_path, script, args):
    (line,) = python(ROOT / script, *args, code=2, cwd=tmp_path).output.splitlines()
    assert "holds a password" in line and "hid/den" not in line
    assert not list(tmp_path.iterdir())


PRUNE = "sweep.prune_at=[100]"
RARE = pytest.mark.exhaustive


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["optimizer.lr=1,2,3", "sweep.zip=[seed,optimizer.lr]"], "seed has 2, optimizer.lr has 3"),
        (["sweep.prune_at=[100,1000]"], "the longest job ends at step 1000"),
        ([PRUNE, "checkpointer=none"], "set a checkpointer"),
        *(
            pytest.param(args, message, marks=RARE)
            for args, message in [
                (["sweep.zip=[sed]"], "Did you mean seed?"),
                (["sweep.prune_at=100,200"], "Write a list"),
                (["sweep.kep=0.5"], "Did you mean sweep.keep?"),
                (["sweep.keep=0.5"], "needs steps to prune at"),
                ([PRUNE, "sweep.keep=2"], "sweep.keep=2 isn't allowed"),
                ([PRUNE, "train.monitor=eval/loss,eval/accuracy"], "one train.monitor"),
                ([PRUNE, "hooks=ema", "train.monitor=eval/ema/loss"], "multiples of evaluator"),
                (["sweep.gpus_per_job=99"], "Lower it"),
                (["optimizer.lr=interval(0,1)"], "has an interval"),
                (["hparams_search=optuna", "hydra.sweeper.n_trials=0"], "n_trials=0 isn't allowed"),
                (["hparams_search=optuna", "hydra.sweeper.storage=nothing"], "Can't use hydra"),
                (["hparams_search=optuna", "optimizer.rl=1,2"], "Did you mean optimizer.lr?"),
            ]
        ),
    ],
)
def test_a_sweep_that_can_t_work_is_refused_before_any_job(tmp_path, args, message):
    output = python(ROOT / "train.py", "-m", "seed=0,1", *args, code=2, cwd=tmp_path).output
    (line,) = output.splitlines()
    assert message in line
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_fork_s_config_may_lack_the_sweep_s_keys(tmp_path):
    config = yaml.safe_load((ROOT / "conf/train.yaml").read_text())
    del config["sweep"]
    conf = shutil.copytree(ROOT / "tests/samples/conf", tmp_path / "conf")
    (conf / "older.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    flags = f"--config-dir={conf}", "--config-name=older"
    sweep = Sweep(tmp_path / "sweep", *flags, *PLAIN[1:], "seed=0", "+vars.a=1")
    sweep.run("sweep.zip=[seed,+vars.a]")
    assert [run.result["status"] for run in sweep.runs] == ["finished"]


def test_a_sweep_is_refused_under_an_outside_launcher(tmp_path):
    env = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
    assert "without torchrun" in Sweep(tmp_path, "seed=0,1").run(code=2, env=env).output


@pytest.mark.slow
def test_hydra_run_dir_is_run_dir(tmp_path, shared_run):
    python("train.py", *PLAIN, f"hydra.run.dir={tmp_path}/007 (a)")
    Run(tmp_path / "007 (a)").assert_equals(shared_run(*PLAIN))


@pytest.mark.slow
def test_run_dir_becomes_the_sweep_s_folder(tmp_path):
    python("train.py", *PLAIN, "-m", "+vars.note='a/../b c','é, *'", f"run.dir={tmp_path}")
    sweep = Sweep(tmp_path)
    assert len(sweep.runs) == 2
    assert {run.dir.name for run in sweep.runs} == set(sweep.records)


@pytest.mark.slow
def test_eval_needs_only_the_remote(tmp_path):
    run = Run(tmp_path / "run", *PLAIN, f"run.remote={tmp_path}/bucket")
    run.train()
    env = {"TRAINKEEL_CACHE": str(tmp_path / "cache")}
    output = python("eval.py", f"run.remote={tmp_path}/bucket", env=env).output
    assert f"{run.result['metrics']['eval/loss']:.5g}" in output
    assert f"Step 40 of {tmp_path}/cache" in output
