"""The loggers that write files, under many more restarts than real processes would allow."""

import csv
import json
import random

import numpy as np
import pytest

from tests.harness import needs
from tests.loggers import readers
from trainkeel.base.errors import UsageError
from trainkeel.loggers import RunInfo
from trainkeel.loggers.csv import CsvLogger
from trainkeel.loggers.media import pixels
from trainkeel.loggers.tensorboard import TensorBoardLogger
from trainkeel.loggers.wandb import WandbLogger


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    ("kind", "read"),
    [
        (CsvLogger, readers.csv_numbers),
        pytest.param(TensorBoardLogger, readers.tensorboard_numbers, marks=needs("tensorboard")),
    ],
)
def test_restarts_leave_what_metrics_jsonl_has(tmp_path, kind, read, seed):
    """Each attempt has other values, and a logger may lag behind the file or be cut mid-write."""
    rng, rows, step = random.Random(seed), [], 0

    def save():
        (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    for last in [False] * 6 + [True]:
        rows = [r for r in rows if r["step"] < step or (r["step"] == step and "train/a" in r)]
        new = [{"step": step, "eval/b": rng.randrange(99)}] if step and step % 4 == 0 else []
        for later in range(step + 1, step + 10):
            new += [{"step": later, "train/a": rng.randrange(99)}] * (later % 2 == 0)
            new += [{"step": later, "eval/b": rng.randrange(99)}] * (later % 4 == 0)
        save()
        logger = kind()
        logger.start(RunInfo(tmp_path, "id", step))
        rows += new
        for row in new[: None if last else rng.randrange(len(new) + 1)]:
            logger.write(row["step"], {k: v for k, v in row.items() if k != "step"})
        if not last and rng.random() < 0.5:
            newest = max([*tmp_path.glob("tensorboard/*"), *tmp_path.glob("*.csv")])
            newest.write_bytes(newest.read_bytes()[: -rng.randrange(1, 30)])
        step = rng.randrange(max(step - 3, 0), step + 10)
    assert read(tmp_path) == readers.numbers(rows)


def test_csv_names_stay_text_and_gaps_stay_empty(tmp_path):
    logger = CsvLogger()
    logger.start(RunInfo(tmp_path, "id"))
    logger.write(1, {"=1+1": -0.5, 'a,"é"\nb': float("nan")})
    logger.write(1, {"late": 2})
    with (tmp_path / "metrics.csv").open(newline="", encoding="utf-8") as file:
        rows = list(csv.reader(file))
    assert rows == [["step", "'=1+1", 'a,"é"\nb', "late"], ["1", "-0.5", "", "2"]]


def test_a_batch_of_images_becomes_a_grid():
    batch = np.arange(1, 4, dtype=np.uint8).reshape(3, 1, 1, 1).repeat(2, axis=2)
    assert pixels(batch)[..., 0].tolist() == [[1, 1, 2, 2], [3, 3, 0, 0]]


@pytest.mark.parametrize("arguments", [{"project": "a/b"}, {"tags": ["x" * 65]}])
def test_what_wandb_would_refuse_is_refused_before_training(arguments):
    with pytest.raises(UsageError, match="wandb takes"):
        WandbLogger(**arguments)
