"""What a resume does with metrics.jsonl."""

import json

import pytest

from trainkeel.run.metrics_file import MetricsFile

ROWS = [{"step": 5, "train/loss": 2.5}, {"step": 10, "train/loss": 1.5}, {"step": 10, "eval/x": 1}]


@pytest.fixture
def saved(tmp_path):
    """A file that went on after the checkpoint of step 10, and what that checkpoint has of it."""
    file = MetricsFile(tmp_path / "metrics.jsonl")
    file.append(5, {"train/loss": 2.5}), file.append(10, {"train/loss": 1.5})
    mark = file.sync()
    file.append(10, {"eval/x": 1}), file.append(15, {"train/loss": 0.5})
    return file.path, mark


def rows(path):
    return [json.loads(row) for row in path.read_text().splitlines()]


DAMAGE = {
    "none": lambda path: None,
    "digit": lambda path: path.write_text(path.read_text().replace("2.5", "6.5")),
    "cut": lambda path: path.write_bytes(path.read_bytes()[:40]),
    "deleted": lambda path: path.unlink(),
    "copy deleted": lambda path: path.with_name(".metrics.jsonl.copy").unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_rows_up_to_the_step_survive_and_are_never_rewritten(damage, saved):
    path, mark = saved
    DAMAGE[damage](path)
    (file := MetricsFile(path)).rewind(10, *mark)
    file.append(10, {"eval/x": 3}), file.append(10, {"eval/x": 3, "eval/y": 4})
    expected, later = [*ROWS, {"step": 10, "eval/y": 4}], file.sync()
    assert rows(path) == expected
    DAMAGE["digit"](path)
    MetricsFile(path).rewind(11, *later)
    assert rows(path) == expected


def test_with_both_copies_damaged_the_readable_rows_are_kept(saved):
    path, mark = saved
    DAMAGE["cut"](path), DAMAGE["copy deleted"](path)
    MetricsFile(path).rewind(10, *mark)
    assert rows(path) == ROWS[:1] and path.with_suffix(".jsonl.damaged").stat().st_size == 40
