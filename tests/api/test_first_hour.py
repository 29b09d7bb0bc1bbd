"""Errors that point at the user's own line or file, `trainkeel batch`, and breakpoints."""

import os
import pty
import re
import sys
import termios
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import PIL.Image
import pytest

from tests.harness import PLAIN, ROOT, Run, needs_backend, python, started

pytestmark = pytest.mark.slow

TASK = "task._target_=tests.samples.mistakes.Task"
DATA = "data._target_=tests.samples.mistakes.data", "train.steps=80"


@pytest.mark.parametrize(
    ("more", "line"),
    [
        ((TASK, "+task.does=raise"), 'json.loads("{")'),
        ((TASK, "+task.does=init"), 'raise KeyError("too soon")'),
        ((*DATA, "+data.does=raise"), 'raise LookupError("no such row")'),
    ],
)
def test_a_traceback_has_only_the_users_frames(tmp_path, more, line):
    run = Run(tmp_path / "run", *PLAIN, *more)
    output = run.train(code=1, env={"TRAINKEEL_CACHE": tmp_path / "cache"}).output
    frames = re.findall(r'File "(.*)", line.*\n +(.*)', output)
    assert frames[-1] == (f"{ROOT}/tests/samples/mistakes.py", line)
    assert not any("/src/trainkeel/" in file for file, _ in frames)
    whole = Path(re.search(r"all of it is in (.*)\):", output)[1])
    assert "launch/worker.py" in whole.read_text() and line in whole.read_text()
    assert whole.is_relative_to(run.dir) or not run.dir.exists()


@pytest.mark.parametrize(
    ("file", "content", "more"),
    [
        ("data/mine.yaml", "_target_: tests.samples.mistakes.dta", ["data=mine"]),
        pytest.param(
            "data/mine.yaml",
            "{_target_: tests.samples.mistakes.data, dose: 1}",
            ["data=mine"],
            marks=pytest.mark.exhaustive,
        ),
        ("debug/mine.yaml", "# @package _global_\ntask: {pace: 1}", ["debug=mine"]),
    ],
)
def test_a_wrong_target_or_argument_names_its_file(tmp_path, file, content, more):
    conf = tmp_path / "conf"
    (conf / file).parent.mkdir(parents=True)
    (conf / file).write_text(content)
    for group in ("backend", "experiment"):
        (conf / group).symlink_to(ROOT / "tests/samples/conf" / group)
    output = Run(tmp_path / "run", f"--config-dir={conf}", *PLAIN[1:], *more).train(code=2).output
    assert f"is set in {conf / file}." in output and "Traceback" not in output


def show_batch(tmp_path, *more):
    (here := tmp_path / "here").mkdir()
    env = {"TRAINKEEL_CACHE": tmp_path / "cache"}
    output = python("-m", "trainkeel", "batch", *more, cwd=here, env=env).output
    assert not list(here.iterdir())
    return output


@needs_backend("jax")
def test_batch_shows_the_frameworks_types_and_pictures(tmp_path):
    output = show_batch(tmp_path, "backend=jax", "train.batch_size=16")
    assert re.search(r"inputs +\(16, 8, 8\) +float32 +0 +0\.\d+ +1 +0\n", output)
    assert re.search(r"label +\(16,\) +int32", output)  # the source's are int64
    picture = np.array(PIL.Image.open(re.search(r"as pictures: (.*)", output)[1]))
    assert picture.shape == (32, 32, 3) and picture.max() == 255


def test_batch_decodes_text(tmp_path):
    (tmp_path / "a.txt").write_text("one two " * 200)
    data = "data=text", f"data.path={tmp_path}/a.txt", "data.seq_len=8", "cluster.processes=2"
    output = show_batch(tmp_path, *PLAIN, *data)
    assert "inputs[0]: 'one two '" in output and "targets[0]: 'ne two o'" in output


@pytest.mark.parametrize(
    ("more", "name", "value"),
    [((TASK, "+task.does=break"), "step", 15), ((*DATA, "+data.does=break"), "index", 7)],
)
def test_a_breakpoint_has_a_prompt_for_longer_than_the_timeouts(tmp_path, more, name, value):
    limits = "cluster.stall_timeout=1", "data_readiness.timeout=1"
    command = Run(tmp_path / "run", *PLAIN, *more, *limits).command()
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(ours, (24, 100))
    os.set_blocking(ours, False)
    on_terminal = (
        "import os, sys; terminal = os.open(sys.argv[1], os.O_RDWR); os.dup2(terminal, 0); "
        "os.dup2(terminal, 1); os.execv(sys.executable, [sys.executable, *sys.argv[2:]])"
    )
    screen = bytearray()

    def shows(text):
        with suppress(OSError):
            screen.extend(os.read(ours, 2**16))
        return screen.endswith(text.encode())

    env = {"TERM": "dumb"}
    with started(sys.executable, "-c", on_terminal, os.ttyname(theirs), *command, env=env) as job:
        job.until(lambda: shows("(Pdb) "))
        time.sleep(3)
        assert shows("(Pdb) ")
        assert re.search(rb"step/s.*\r *\r> [^\r]*mistakes\.py", screen, re.S)  # the bar has gone
        os.write(ours, f"p {name} * 1001\n".encode())
        job.until(lambda: shows(f"{value * 1001}\r\n(Pdb) "))
        os.write(ours, b"c\n")
        job.until(lambda: shows("never") or job.code is not None)
        job.wait(0)
    os.close(ours)
    os.close(theirs)


@pytest.mark.exhaustive
def test_a_breakpoint_with_no_terminal_gives_the_fix(tmp_path):
    run = Run(tmp_path / "run", *PLAIN, TASK, "+task.does=break")
    assert "cluster.processes=1" in run.train(code=1).output
