"""The trackers through train.py, against metrics.jsonl."""

import json
import shlex
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from tests.harness import PLAIN, ROOT, Run, needs, python, started
from tests.loggers import readers
from tests.loggers.wandb_server import API_KEY, serving
from trainkeel.base.faults import Fault

pytestmark = pytest.mark.slow

SECRETS = ("+vars.hf_token=hf_hidden_1", "+vars.mirror='https://me:hidden_2@localhost/x'")


@pytest.fixture
def server():
    with serving() as server:
        yield server


def folder_to_sync(output):
    return Path(shlex.split(output.partition("wandb sync ")[2].splitlines()[0])[0])


def alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@needs("tensorboard")
def test_each_tracker_has_one_curve_after_a_kill_with_no_api_key(tmp_path, server):
    named = [f"logger.wandb.{key}={key[0]}" for key in ("project", "entity", "name", "group")]
    run = Run(tmp_path / "my run", *PLAIN, *SECRETS, "logger=[wandb,tensorboard,csv]", *named)
    env = server.environment(tmp_path, key="")
    with run.start(fault=Fault("hang", "step", 29), env=env) as job:
        job.until(lambda: "wandb sync" in job.output and 20 in run.checkpoints)
        job.until(lambda: (28, "train/loss") in readers.tensorboard_numbers(run.dir))
        job.until(lambda: len(readers.wandb_rows(folder_to_sync(job.output))) >= 4)
        helpers = job.descendants()
        assert any("wandb" in helper.name() for helper in helpers)
        job.popen.kill()
    deadline = time.monotonic() + 60
    while (left := list(filter(alive, helpers))) and time.monotonic() < deadline:
        time.sleep(0.1)
    for helper in left:
        helper.kill()
    assert not left

    output = run.train("logger.wandb.tags=[first,2]", env=env).output
    assert run.attempts[1]["from_step"] == 20
    truth = readers.numbers(run.rows)
    assert readers.csv_numbers(run.dir) == truth
    assert readers.tensorboard_numbers(run.dir) == {k: np.float32(v) for k, v in truth.items()}
    offline = folder_to_sync(output)
    assert readers.wandb_numbers(readers.wandb_rows(offline)) == truth
    assert "no API key" in output and "Warning: Wandb" not in output
    assert server.bodies == []

    opened = next(r.run for r in readers.wandb_records(offline) if r.HasField("run"))
    config = {item.key: json.loads(item.value_json) for item in opened.config.update}
    assert config["model"]["hidden"] == [24, 12]
    assert config["vars"]["hf_token"].startswith("${oc.env")
    assert (opened.run_id, list(opened.tags)) == (run.result["id"], ["first", "2"])
    assert [opened.project, opened.entity, opened.display_name, opened.run_group] == list("peng")
    for path, content in run.files().items():
        if {"wandb", "tensorboard"} & set(path.relative_to(run.dir).parts):
            assert b"hidden_1" not in content and b"hidden_2" not in content, path

    # Uploading both attempts' folders doubles nothing.
    env = server.environment(tmp_path)
    python("-m", "wandb", "sync", "--yes", run.dir / "wandb", env=env, cwd=tmp_path)
    assert readers.wandb_numbers(server.rows) == truth


@pytest.mark.services
def test_the_wandb_server_gets_each_step_once(tmp_path, server):
    run = Run(tmp_path / "run", *PLAIN, *SECRETS, "train.log_every=5", "logger=wandb")
    env = server.environment(tmp_path) | {"WANDB_X_FILE_STREAM_TRANSMIT_INTERVAL": "0.1"}
    patient = ("logger.wandb.timeout=100", "metric_writer.close_timeout=200")

    # Stopped between a step's training row and its evaluation.
    run.train(*patient, fault=Fault("SIGTERM", "evaluation", 2), env=env, code=75)
    assert max(run.curve("train/loss")) == 20 and not run.curve("eval/loss")
    del server.histories[run.result["id"]][
        -1:
    ]  # the server is behind the checkpoint, as after an outage

    # Killed with the server ahead of the checkpoint.
    with run.start(
        *patient, "checkpointer.every=100", fault=Fault("hang", "step", 37), env=env
    ) as job:
        job.until(lambda: any(row["_step"] == 30 for row in server.rows))
    run.train(*patient, env=env)

    assert [attempt["from_step"] for attempt in run.attempts] == [0, 20, 20]
    assert list(server.runs) == [run.result["id"]]
    sent, truth = readers.wandb_numbers(server.rows), readers.numbers(run.rows)
    assert sent.keys() == truth.keys()
    assert {key: sent[key] for key in run.curves} == run.curves
    everything = b"".join(server.bodies)
    assert b"hf_token" in everything
    assert not any(text in everything for text in (b"hidden_1", b"hidden_2", API_KEY.encode()))


def test_a_failure_reaches_wandb_and_doubles_nothing(tmp_path, server):
    run = Run(tmp_path / "run", *PLAIN, "logger=wandb", "logger.wandb.timeout=100")
    # The plain writer waits for wandb to start, so that the failure finds it open.
    env, waiting = server.environment(tmp_path), "metric_writer=plain"
    run.train(waiting, fault=Fault("raise", "evaluation", 2), env=env, code=1)
    run.assert_failed(0, "evaluation", "planted fault")
    assert b'"exitcode":1' in b"".join(server.bodies)
    run.train(waiting, env=env)
    sent = readers.wandb_numbers(server.rows)
    assert {key: sent[key] for key in run.curves} == run.curves


def test_wandb_goes_offline_when_its_server_is_down(tmp_path, server):
    server.down = True
    run = Run(tmp_path / "run", *PLAIN, "logger=wandb", "logger.wandb.timeout=3")
    output = run.train("metric_writer.close_timeout=200", env=server.environment(tmp_path)).output
    assert server.bodies and "can't open the run" in output
    rows = readers.wandb_rows(folder_to_sync(output))
    assert readers.wandb_numbers(rows) == readers.numbers(run.rows)


OUTAGE = """
import logging, sys, time
from pathlib import Path
from trainkeel.loggers import RunInfo
from trainkeel.loggers.wandb import WandbLogger

logging.basicConfig()
logging.getLogger("trainkeel").setLevel(logging.INFO)
folder, logger = Path(sys.argv[1]), WandbLogger(timeout=5)
logger.start(RunInfo(folder, "abc"))
for step in (1, 2, 3):
    logger.write(step, {"loss": 1 / step})
while not (folder / "down").exists():
    time.sleep(0.05)
logger.write(4, {"loss": 1 / 4})
logger.close("finished")
"""


@pytest.mark.services
def test_an_outage_holds_nothing_up_and_the_printed_command_fixes_it(tmp_path, server):
    env = server.environment(tmp_path) | {"WANDB_X_FILE_STREAM_TRANSMIT_INTERVAL": "0.1"}
    rows = [{"step": step, "loss": 1 / step} for step in (1, 2, 3, 4)]
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    with started(sys.executable, "-c", OUTAGE, tmp_path, env=env) as job:
        job.until(lambda: len(server.rows) == 2)
        server.down = True
        (tmp_path / "down").touch()
        job.wait()
    server.down = False
    python("-m", "wandb", "sync", folder_to_sync(job.output), env=env, cwd=tmp_path)
    assert readers.wandb_numbers(server.rows) == readers.numbers(rows)


SLOW_LINK = """
import sys
from pathlib import Path
from trainkeel.cluster import Peers
from trainkeel.loggers import RunInfo
from trainkeel.loggers.wandb import WandbLogger
from trainkeel.safety import SafeMetricWriter

folder, logger = Path(sys.argv[1]), WandbLogger(timeout=6, close_timeout=float(sys.argv[2]))
writer = SafeMetricWriter(Peers(), [logger], folder / "metrics.jsonl", float(sys.argv[3]))
writer.start(RunInfo(folder, "abc"))
for step in (1, 2, 3):
    writer.write(step, {"loss": 1 / step})
writer.close("finished")
"""
ROWS = [{"step": step, "loss": 1 / step} for step in (1, 2, 3)]


@pytest.mark.services
def test_a_slow_link_gets_a_finished_runs_last_rows(tmp_path, server):
    server.seconds_for_rows = 7
    output = python("-c", SLOW_LINK, tmp_path, 200, 1, env=server.environment(tmp_path)).output
    assert "sent again" in output and not list(tmp_path.glob("wandb/offline-*"))
    assert readers.wandb_numbers(server.rows) == readers.numbers(ROWS)


@pytest.mark.exhaustive
def test_a_link_that_is_too_slow_leaves_them_offline(tmp_path, server):
    server.seconds_for_rows = 1000
    python("-c", SLOW_LINK, tmp_path, 2, 200, env=server.environment(tmp_path), deadline=150)
    (folder,) = tmp_path.glob("wandb/offline-*")
    assert readers.wandb_numbers(readers.wandb_rows(folder)) == readers.numbers(ROWS)


def test_a_missing_extra_is_named(tmp_path):
    hidden = "import runpy, sys; sys.modules['tensorboard'] = None; "
    script = f"{hidden}runpy.run_path({str(ROOT / 'train.py')!r}, run_name='__main__')"
    done = python("-c", script, "logger=[csv,tensorboard]", f"run.dir={tmp_path}/run", code=2)
    assert ".[tensorboard]" in done.output and "Traceback" not in done.output
    assert not (tmp_path / "run").exists()


MEDIA = """
import sys
from pathlib import Path
import numpy as np
from trainkeel.loggers import RunInfo
from trainkeel.loggers.tensorboard import TensorBoardLogger
from trainkeel.loggers.wandb import WandbLogger
from trainkeel.stats import Histogram, Image, Text

for logger in (TensorBoardLogger(), WandbLogger(mode="offline")):
    logger.start(RunInfo(Path(sys.argv[1]), "abc", sweep="/sweeps/widths"))
    logger.write(3, {
        "loss": 0.25,
        "image": Image(np.array([[0.0, 0.2], [1.0, 0.6]])),
        "wrong": Image(np.zeros(5)),
        "spread": Histogram(np.array([1.0, 1.0, 3.0, np.nan])),
        "sample": Text("<b>*a*</b>"),
    })
    logger.close("finished")
assert "tensorflow" not in sys.modules
"""


@needs("tensorboard", "PIL")
def test_images_histograms_and_text_arrive_without_tensorflow(tmp_path):
    import io

    import PIL.Image

    def red(file):
        return np.asarray(PIL.Image.open(file))[..., 0].tolist()

    output = python("-c", MEDIA, tmp_path, env={"WANDB_MODE": "disabled"}).output  # `mode` wins
    assert output.count("wrong can't be shown") == 2
    board = {tag: v for (step, tag), v in readers.tensorboard_values(tmp_path) if step == 3}
    assert board["loss"].simple_value == 0.25
    assert red(io.BytesIO(board["image"].image.encoded_image_string)) == [[0, 51], [255, 153]]
    spread = board["spread"].histo
    assert (spread.min, spread.max, spread.bucket[0], spread.bucket[-1]) == (1, 3, 2, 1)
    assert board["sample"].tensor.string_val == [b"    <b>*a*</b>"]

    (folder,) = tmp_path.glob("wandb/offline-*")
    (row,) = readers.wandb_rows(folder)
    assert (row["_step"], row["loss"]) == (3, 0.25)
    assert red(folder / "files" / row["image.path"]) == [[0, 51], [255, 153]]
    assert (row["spread.values"][0], row["spread.values"][-1]) == (2, 1)
    assert "&lt;b&gt;*a*" in (folder / "files" / row["sample.path"]).read_text()
    opened = next(r.run for r in readers.wandb_records(folder) if r.HasField("run"))
    assert opened.run_group == "widths"
