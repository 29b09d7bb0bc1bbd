import base64
import io
import json
import sys

import numpy as np
import pytest

from tests.harness import TINY, Run, needs, python
from tests.report.folders import Page, attempt, csv_rows, make_run, noisy_rows, write
from trainkeel import UsageError
from trainkeel.base.faults import Fault
from trainkeel.report.command import main
from trainkeel.report.runs import Curve, read_curves

pytestmark = needs("matplotlib")


def report(folder):
    assert main([str(folder)]) == 0
    return csv_rows(folder), Page(folder)


def red_columns(source):
    """Where a chart has a restart's line, as shares of its width."""
    import PIL.Image

    image = PIL.Image.open(io.BytesIO(base64.b64decode(source.partition(",")[2])))
    red, green = np.asarray(image)[..., :2].astype(int).transpose(2, 0, 1)
    return np.flatnonzero((red - green > 100).sum(0) > 100) / image.width


@pytest.mark.slow
def test_a_real_run_while_live_once_killed_and_when_finished(tmp_path):
    run = Run(tmp_path / "run", *TINY)
    with run.start(fault=Fault("hang", "step", 29)) as job:
        job.until(lambda: 20 in run.checkpoints and 28 in run.curve("train/loss"))
        rows, page = report(run.dir)
        assert (rows["run"]["status"], rows["run"]["step"]) == ("running", "28")
        assert not red_columns(page.images()["train/loss"]).size
    assert report(run.dir)[0]["run"]["status"] == "killed"
    run.train()

    # As eval.py leaves them after evaluating other data at the same step.
    (own,) = run.dir.glob("evals/eval/40-*/result.json")
    metrics = json.loads(own.read_text())["metrics"]
    other = metrics | {"loss": 9.0, "confusion": np.eye(10, dtype=int).tolist()}
    for key in ("0", "z"):
        write(run.dir / f"evals/eval/40-{key}/result.json", {"step": 40, "metrics": other})

    output = python("-m", "trainkeel", "report", run.dir).output
    row, page = csv_rows(run.dir)["run"], Page(run.dir)
    assert "finished" in output and "40 of 40" in output and "Warning" not in output
    assert float(row["best"]) == min(run.curve("eval/loss").values())
    recorded = sum(sum(attempt["seconds"].values()) for attempt in run.attempts)
    assert sum(float(v) for k, v in row.items() if "seconds/" in k) == pytest.approx(recorded)
    assert [[int(n) for n in line[1:]] for line in page.tables[1][1:]] == metrics["confusion"]
    marked = red_columns(page.images()["train/loss"])
    assert marked.size and marked == pytest.approx(0.48, abs=0.03)  # step 20, between 7 and 40


def test_goodput_leaves_out_the_steps_that_were_redone(tmp_path):
    seconds = {"start-up": 4, "compile": 2, "read": 10, "step": 40, "save": 3, "evaluation": 1}
    attempts = [
        attempt(0, 100, "killed", seconds=seconds),
        attempt(None, 0, "failed", started=70, seconds={"start-up": 5}),
        attempt(80, 90, "killed", started=80, seconds={"step": 5}),  # whose checkpoint went bad
        attempt(50, 100, "finished", started=90, seconds={"step": 20, "log": 10}),
    ]
    rows, page = report(make_run(tmp_path / "run", attempts=attempts))
    spent = {k[8:]: float(v) for k, v in rows["run"].items() if k.startswith("seconds/")}
    assert spent == {
        **{"start-up": 9, "compile": 2, "data wait": 5, "steps": 40, "evaluation": 1},
        **{"checkpoints": 3, "redone work": 30, "other": 10},
    }
    assert float(rows["run"]["goodput"]) == 0.4
    assert "The 20 s between attempts" in page.text


@pytest.mark.parametrize("mode", ["min", "max"])
def test_a_sweep_is_grouped_by_what_varies(tmp_path, capsys, mode):
    bests = {("jax", 0.001): [0.1, 0.2, 0.6], ("jax", 0.01): [0.9], ("torch", 0.001): [0.4, 0.5]}
    for (backend, lr), values in bests.items():
        for seed, best in enumerate(values):
            config = {"seed": seed, "optimizer": {"lr": lr}, "backend": {"_target_": backend}}
            record = attempt(command=f"train.py backend={backend}", choices={"backend": backend})
            make_run(tmp_path / f"{backend}-{lr}-{seed}", best, config, [record], mode=mode)
    config |= {"seed": 2}
    error = {"rank": 1, "phase": "step", "message": "the loss is not finite"}
    make_run(tmp_path / "diverged", 0.45, config, [record], mode=mode, status="failed", error=error)
    overrides = ["backend=torch", "optimizer.lr=1e-3", "seed=3"]
    write(
        tmp_path / ".jobs/never.json", {"overrides": overrides, "exit_code": 2, "error": "No GPU"}
    )

    rows, page = report(tmp_path)
    assert list(rows["never"])[:5] == ["run", "backend", "optimizer.lr", "seed", "status"]
    assert (rows["never"]["status"], rows["never"]["error"]) == ("failed", "No GPU")
    for (backend, lr), values in bests.items():
        row = rows[f"{backend}-{lr}-0"]
        assert float(row["best_mean"]) == pytest.approx(np.mean(values))
        expected = pytest.approx(np.std(values, ddof=1)) if len(values) > 1 else ""
        assert (row["best_std"] and float(row["best_std"])) == expected
    ranked = [line[1:5] for line in page.tables[1][1:]]
    assert ranked[:: 1 if mode == "min" else -1] == [
        ["jax", "0.001", "3 of 3", "0.3 ± 0.26"],
        ["torch", "0.001", "2 of 4", "0.45 ± 0.071"],
        ["jax", "0.01", "1 of 1", "0.9"],
    ]
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("No GPU", "not finite", "0.3 ± 0.26"))


@pytest.mark.parametrize("classes", [2, 40])
def test_users_text_stays_text_and_credentials_stay_out(tmp_path, capsys, classes):
    odd = "=1+1 <script>\"'&amp; $\\x$ 猫\x1b[2J"
    metric, matrix = f"eval/{odd}", np.ones((classes, classes), int).tolist()
    for name in (odd, "plain"):
        config = {"vars": {"note": name, "api_key": f"hidden_{name}"}}
        run = make_run(tmp_path / name, config=config, rows=[{"step": 10, metric: 1.0}])
        write(run / "data.json", {"spec": {"class_names": [odd] * classes}})
        write(run / "evals/eval/10-a/result.json", {"metrics": {odd: 1.0, "confusion": matrix}})
    for folder in (tmp_path, tmp_path / odd):
        rows, page = report(folder)
        assert any(odd in line for line in page.tables[-2 if folder != tmp_path else -1])
        assert metric in page.images() and "script" not in dict(page.tags)
        assert all(source.startswith("data:") for source in page.images().values())
        assert "hidden_" not in page.text + str(rows)
        assert f"'{odd}" in rows
    assert csv_rows(tmp_path)[f"'{odd}"]["vars.note"] == f"'{odd}"
    assert "\x1b" not in capsys.readouterr().out.partition("Wrote")[0]


def test_damage_is_named_and_the_rest_is_reported(tmp_path, capsys):
    make_run(tmp_path / "whole")
    make_run(tmp_path / "newer", format=99)
    make_run(tmp_path / "fresh", rows=[], status="running", metrics={})
    for name in ("result.json", "config.yaml", "attempts/1.json", "metrics.jsonl"):
        (make_run(tmp_path / name[:4]) / name).write_bytes(b"{\0\xff\n")
    rows, _ = report(tmp_path)
    assert {name: row["status"] for name, row in rows.items()} == {
        **dict.fromkeys(["whole", "conf", "atte", "metr"], "finished"),
        **{"newer": "unreadable", "resu": "damaged", "fresh": "running"},
    }
    warnings = capsys.readouterr().err
    assert all(name in warnings for name in ("config.yaml", "1.json", "metrics.jsonl"))
    for name in ("fresh", "resu", "conf", "atte", "metr"):
        assert name in report(tmp_path / name)[0]


def test_curves_skip_gaps_and_a_line_being_written(tmp_path):
    path = tmp_path / "metrics.jsonl"
    path.write_text(
        '{"step": 1, "a": 0.1}\n{"step": 2, "a": null}\n{"step": 3, "a": 3}\n{"step": 4,'
    )
    curves, damaged = read_curves(path)
    assert (list(curves["a"].steps), list(curves["a"].values), damaged) == ([1, 3], [0.1, 3], 0)
    short = Curve(np.arange(5.0), np.array([1.0, 3, 5, 7, 9])).averaged(3)
    assert (list(short.steps), list(short.values)) == ([0.5, 2.5, 4], [2, 6, 9])


def test_bad_input_gets_a_short_message(tmp_path, monkeypatch):
    def refusal(*args):
        with pytest.raises(UsageError) as caught:
            main([*map(str, args)])
        (line,) = str(caught.value).splitlines()
        return line

    run = make_run(tmp_path / "sweep" / "run")
    assert "No such file" in refusal(tmp_path / "missing")
    assert f"Did you mean {run.parent}?" in refusal(tmp_path)
    assert "--output" in refusal(run, "--output", run / "config.yaml")
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert ".[report]" in refusal(run)
    assert not list(tmp_path.rglob("report.*"))


@pytest.mark.exhaustive
def test_the_page_of_a_large_sweep_stays_small(tmp_path):
    for seed in range(100):
        config = {"seed": seed // 20, "optimizer": {"lr": (1 + seed % 20) / 1000}}
        make_run(tmp_path / str(seed), 1 / (1 + seed), config, rows=noisy_rows(seed, 10_000))
    rows, page = report(tmp_path)
    assert len(rows) == 100 and "train/loss" in page.images()
    assert (tmp_path / "report.html").stat().st_size < 10_000_000


def test_seeds_stay_together_when_a_sweep_went_on_with_another_time_limit(tmp_path):
    for seed, limit in enumerate([60, None]):
        make_run(tmp_path / str(seed), seed, {"seed": seed, "train": {"time_limit": limit}})
    row = report(tmp_path)[0]["0"]
    assert (row["seeds"], row["best_mean"]) == ("2", "0.5")
