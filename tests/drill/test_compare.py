"""Checks that only a fault in the machinery would trip, tried on a run folder made by hand."""

import json

import pytest

from trainkeel.drill.compare import check_attempt, check_end
from trainkeel.drill.runs import Attempt, Failed, Run

ROWS = [{"step": 3, "train/loss": 0.5}, {"step": 6, "eval/loss": 0.25}]


def made(folder, from_step=0, rows=ROWS, weights=b"weights", step=6):
    run = Run(folder, plan=None)
    run.attempts.append(Attempt(folder, process=None, limit=None))
    files = {
        "attempts/1.json": json.dumps({"from_step": from_step}),
        "metrics.jsonl": "".join(json.dumps(row) + "\n" for row in rows),
        "result.json": json.dumps({"format": 1, "status": "finished", "step": step}),
    }
    (run.path / "attempts").mkdir(parents=True)
    for name, text in files.items():
        (run.path / name).write_text(text)
    (run.path / "model.safetensors").write_bytes(weights)
    (folder / "output.txt").touch()
    return run


def check(tmp_path, **changes):
    run, reference = made(tmp_path / "a", **{"from_step": 4} | changes), made(tmp_path / "b")
    check_attempt(run, reference, from_step=4)
    check_end(run, reference)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"from_step": 0}, "started from step 0, not 4"),  # starting over would match in the end
        ({"rows": [ROWS[0], *ROWS]}, "step 3: metrics.jsonl has train/loss 2 times"),
        ({"rows": ROWS[:1]}, "step 6: metrics.jsonl has eval/loss 0 times"),
        ({"rows": [ROWS[0], {"step": 6, "eval/loss": 0.25 + 1e-16}]}, "step 6: eval/loss is 0.25"),
        ({"weights": b"weightt"}, "model.safetensors differs"),
        ({"step": 5}, "result.json has step 5, not 6"),
    ],
)
def test_any_difference_but_in_perf_fails(tmp_path, changes, message):
    check(tmp_path / "same", rows=[row | {"perf/seconds": 1.0} for row in ROWS])
    with pytest.raises(Failed, match=message):
        check(tmp_path, **changes)
