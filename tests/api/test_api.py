"""trainkeel.train and load, in this very process, which they must leave as it was."""

import gc
import json
import logging
import os
import re
import signal
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import hydra
import numpy as np
import psutil
import pytest
from hydra.core.hydra_config import HydraConfig

import trainkeel
from tests.harness import PLAIN, Run, needs_backend, python, tiny

pytestmark = pytest.mark.slow

TASK = "task._target_=tests.samples.mistakes.Task"
DATA = "data._target_=tests.samples.mistakes.data"
INTERRUPT = "+hooks.interrupt._target_=tests.samples.mistakes.Interrupt"


def process_state(folder):
    me, root = psutil.Process(), logging.getLogger()
    return {
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
        "folder": (os.getcwd(), list(sys.path)),
        "environment": dict(os.environ),
        "logging": (list(root.handlers), root.level, logging.getLogRecordFactory()),
        "hooks": (sys.stdout, sys.stderr, sys.breakpointhook, warnings.showwarning),
        "threads": set(threading.enumerate()),
        "children": {child.pid for child in me.children()},
        "files": [file.path for file in me.open_files() if str(folder) in file.path],
        "gc": (gc.isenabled(), gc.get_freeze_count() > 0),
        "random": np.random.get_state()[1].tolist(),
    }


@pytest.fixture
def run(tmp_path):
    """`run.call` is trainkeel.train, and checks that it leaves nothing behind."""

    def call(*more):
        before = process_state(tmp_path)
        try:
            return trainkeel.train(*PLAIN, *more, f"run.dir={run.dir}")
        except BaseException as error:
            run.error = error  # a notebook keeps it too, and with it every frame
            raise
        finally:
            assert process_state(tmp_path) == before

    run = Run(tmp_path / "run", *PLAIN)
    run.call = call
    return run


def test_an_interrupt_saves_and_the_next_call_gives_the_bits_of_train_py(run, tmp_path, shared_run):
    more = INTERRUPT, "logger=csv", "data.workers=1", f"run.remote={tmp_path}/copy"
    with pytest.raises(KeyboardInterrupt, match=f"run.dir={run.dir}"):
        run.call(*more, "train.time_limit=600")
    assert (run.result["status"], run.checkpoints[-1]) == ("preempted", 15)
    made = run.call(*more)
    run.assert_equals(shared_run(*PLAIN))
    assert (made.path, made.result, made.config.train.steps) == (run.dir, run.result, 40)
    assert json.loads((tmp_path / "copy/result.json").read_text())["status"] == "finished"


@pytest.mark.parametrize(
    ("more", "cause", "phase"),
    [
        ((TASK, "+task.does=raise"), json.JSONDecodeError, "step"),
        pytest.param((TASK, "+task.does=exit"), SystemExit, "step", marks=pytest.mark.exhaustive),
        ((TASK, "+task.does=eval"), KeyError, "evaluation"),
        ((DATA, "+data.does=raise", "train.steps=80"), LookupError, "read"),
        ((TASK, "+task.does=hang", "cluster.stall_timeout=1"), trainkeel.RunError, "step"),
    ],
)
def test_a_failure_raises_with_its_cause(run, tmp_path, more, cause, phase):
    with pytest.raises(trainkeel.RunError, match=f"in {phase}") as raised:
        run.call(*more, "logger=csv", f"run.remote={tmp_path}/copy")
    assert type(raised.value.__cause__) is cause
    run.assert_failed(0, phase, "stall_timeout" if cause is trainkeel.RunError else cause.__name__)


def test_a_second_interrupt_stops_at_once(run):
    with pytest.raises(KeyboardInterrupt):
        run.call(INTERRUPT, "+hooks.interrupt.times=2")
    assert run.checkpoints == [10]


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["train.stepz=1"], "Did you mean train.steps"),
        (["+task.pace=1", "logger=csv"], "Unknown key task.pace"),
        (["-m", "seed=1,2"], "trains one run"),
        (["--no-such-flag"], "trains one run"),
        (["task._target_=__main__.Mine", "cluster.processes=2"], "Move it to a file"),
        (["data._target_=__main__.mine", "data.workers=1"], "Move it to a file"),
    ],
)
def test_a_refusal_leaves_no_folder(run, more, message):
    with pytest.raises(trainkeel.UsageError, match=message):
        run.call(*more)
    assert not run.dir.exists()


def test_an_edit_that_this_process_hasnt_loaded_is_named(run, tmp_path, monkeypatch, capfd):
    monkeypatch.syspath_prepend(tmp_path)
    (file := tmp_path / "edited_hook.py").write_text("class Hook:\n  def on_finish(self, run): 1")
    run.call(hook := "+hooks.mine._target_=edited_hook.Hook")
    assert "edited_hook.py" not in capfd.readouterr().err
    file.write_text(file.read_text() + "2")
    run.call(hook)
    assert re.search(r"before edited_hook.py(, .*)? was edited", capfd.readouterr().err)
    file.unlink()


def test_it_recovers_from_a_lack_of_memory(run):
    made = run.call(TASK, "+task.does=memory", "train.microbatches=auto")
    assert (made.result["status"], made.result["microbatches"]) == ("finished", 2)


def test_a_failure_in_other_processes_raises_too(tmp_path):
    more = TASK, "+task.does=raise", "cluster.processes=2", f"run.dir={tmp_path}/run"
    with pytest.raises(trainkeel.RunError, match="at step 15: JSONDecodeError"):
        trainkeel.train(*PLAIN, *more)


def test_the_callers_hydra_and_log_file_go_on_working(run, tmp_path):
    (tmp_path / "own.yaml").write_text("size: 3\n")
    logging.root.addHandler(handler := logging.FileHandler(tmp_path.parent / "own.log", "w"))
    try:
        with hydra.initialize_config_dir(str(tmp_path), version_base="1.3"):
            with ThreadPoolExecutor(1) as pool:  # where no signal can be handled
                pool.submit(run.call).result()
            assert hydra.compose("own").size == 3 and not HydraConfig.initialized()
        logging.warning("still here")
    finally:
        logging.root.removeHandler(handler)
        handler.close()
    assert "still here" in (tmp_path.parent / "own.log").read_text()
    assert run.result["status"] == "finished"


def test_load_only_reads_and_imports_no_framework(shared_run, tmp_path):
    run = shared_run(*PLAIN).copy(tmp_path / "run")
    losses = run.curve("eval/loss")
    with (run.dir / "metrics.jsonl").open("a") as file:
        file.write('{"step": 41, "train/lo')  # as a live run may have it
    before = run.files()
    program = f"""
import sys, trainkeel
assert not {{"hydra", "numpy"}} & sys.modules.keys()
frame = trainkeel.load({str(run.dir)!r}).metrics()
assert frame.index.name == "step" and frame.index.tolist() == [7, 14, 20, 21, 28, 35, 40]
assert frame["eval/loss"].dropna().to_dict() == {losses}
assert not {{"jax", "torch"}} & sys.modules.keys()
"""
    python("-c", program)
    trainkeel.load(run.dir).model("best")
    assert run.files() == before
    with pytest.raises(trainkeel.UsageError, match="isn't a run folder"):
        trainkeel.load(tmp_path)


ON_TORCH = """
import sys, threading, psutil, pytest, safetensors.torch, torch, trainkeel
with pytest.raises(KeyboardInterrupt):
    trainkeel.train(*sys.argv[1:], "train.deterministic=true", "train.check_nans=true",
                    "logger=wandb", "run.dir=other")
assert "wandb-core" not in [child.name() for child in psutil.Process().children()]
assert not (torch.are_deterministic_algorithms_enabled() or torch.is_anomaly_enabled())
assert sys.float_info.min / 2 > 0
with pytest.raises(KeyboardInterrupt):
    trainkeel.train(*sys.argv[1:], "run.dir=run")
with torch.autocast("cpu"):
    run = trainkeel.train(*sys.argv[1:], "run.dir=run")
    assert torch.is_autocast_enabled("cpu")
model, saved = run.model(), safetensors.torch.load_file("run/model.safetensors")
assert isinstance(model, torch.nn.Module) and not model.training
torch.testing.assert_close(model.state_dict(), saved, rtol=0, atol=0)
assert threading.enumerate() == [threading.main_thread()], threading.enumerate()
"""


@needs_backend("torch")
def test_on_torch(tmp_path, shared_run):
    (tmp_path / "script.py").write_text(ON_TORCH)
    python("script.py", *tiny("torch"), INTERRUPT, cwd=tmp_path, preload="torch")
    Run(tmp_path / "run").assert_equals(shared_run(*tiny("torch")))
