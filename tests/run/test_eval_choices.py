"""Which weights eval.py takes, and a run that it can't write to."""

import errno
import shutil

import pytest

from tests.harness import PLAIN, Run
from trainkeel.run import eval_folder


@pytest.mark.slow
def test_an_export_is_evaluated_by_name_from_the_folder_or_the_remote(tmp_path):
    remote = f"run.remote={tmp_path}/remote"
    run = Run(tmp_path / "run", *PLAIN, "hooks=ema", remote)
    run.train()
    found = Run(tmp_path / "elsewhere").evaluated(remote, "checkpoint=ema")
    assert found["step"] == 40
    assert found["metrics"]["eval/loss"] == run.curve("eval/ema/loss")[40]
    found = Run(tmp_path / "elsewhere").evaluated(remote, "checkpoint=20")
    assert found["metrics"]["eval/loss"] == run.curve("eval/loss")[20]
    shutil.rmtree(tmp_path / "remote"), shutil.rmtree(run.dir / "checkpoints")
    best = run.evaluated("checkpoint=best")
    assert best["metrics"]["eval/loss"] == run.result["best"]["value"]
    assert "Its exports are best, model, ema" in run.eval("checkpoint=eam", code=2).output


def test_an_evaluation_on_a_read_only_disk_keeps_no_files(tmp_path, monkeypatch):
    def read_only(path):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(eval_folder, "try_lock", read_only)
    folder = eval_folder.EvalFolder(tmp_path, "eval", 5, "key")
    folder.save({"batches": 1}), folder.write_result({"loss": 1.0}), folder.complete()
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
