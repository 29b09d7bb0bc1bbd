"""A sweep's table of methods, table.tex and curves, against pandas on the run folders."""

import json
import re
import subprocess

import numpy as np
import pandas as pd
import pytest

from tests.harness import needs
from tests.report.folders import Page, attempt, csv_rows, make_run, write
from trainkeel.report import latex, tables
from trainkeel.report.command import main
from trainkeel.report.runs import read_sweep

pytestmark = needs("matplotlib")

BETTER = {"eval/test/loss": "min", "eval/test/skill": "max", "eval/test/norm": None}


def make_job(folder, model, lr, seed, rng, status="finished", value=None, steps=5):
    """The final scores are random, so the best setting on the eval set isn't the best on them."""
    value = rng.random() if value is None else value
    config = {"seed": seed, "optimizer": {"lr": lr}, "model": {"kind": model}}
    command = f"train.py model=x optimizer.lr={lr} seed={seed}"
    record = attempt(command=command, choices={"model": model})
    metrics = {key: rng.normal() for key in BETTER} | {"eval/test/examples": 7}
    final = {"step": 10, "metrics": metrics, "better": BETTER}
    rows = [{"step": 10 * (n + 1), "eval/loss": rng.random() + 1} for n in range(steps)]
    path = folder / f"job{len(list(folder.glob('job*')))}"
    make_run(path, value, config, [record], rows, status=status, final=final)


@pytest.fixture
def sweep(tmp_path):
    rng = np.random.default_rng(0)
    for model in ("a", "b", "c"):
        for lr in (0.1, 0.2):
            for seed in range(3):
                make_job(tmp_path, model, lr, seed, rng, steps=5 - seed)
        make_job(tmp_path, model, 0.3, 0, rng, "pruned", value=-9.0)
    make_job(tmp_path, "a", 0.1, 3, rng, "failed", value=-9.0)
    make_job(tmp_path, "a", 0.2, 3, rng, "preempted", value=9.0)
    make_job(tmp_path, "d", 0.1, 0, rng, "failed")
    return tmp_path


def finished_jobs(folder):
    rows = []
    for path in folder.glob("*/result.json"):
        result = json.loads(path.read_text())
        record = json.loads((path.parent / "attempts/1.json").read_text())
        lr = float(re.search(r"optimizer.lr=(\S+)", record["command"])[1])
        if result["status"] == "finished":
            row = {"path": path.parent, "model": record["choices"]["model"], "lr": lr}
            rows.append(row | {"best": result["best"]["value"]} | result["final"]["metrics"])
    return pd.DataFrame(rows)


def chosen_jobs(folder, by, best="idxmin"):
    jobs = finished_jobs(folder)
    winners = jobs.groupby(["model", "lr"])["best"].mean().groupby(by).agg(best)
    return jobs.set_index(["model", "lr"], drop=False).loc[list(winners)].reset_index(drop=True)


def tex_table(folder):
    lines = (folder / "table.tex").read_text(encoding="utf-8").splitlines()
    titles, *rows = (line[:-3].split(" & ") for line in lines if line.endswith(r" \\"))
    return {row[0]: dict(zip(titles, row, strict=True)) for row in rows}


def numbers(cell):
    return [float(n) for n in re.findall(r"-?[\d.]+", cell.replace("$-$", "-"))]


def compile_table(folder):
    preamble = r"\documentclass{article}\usepackage{booktabs}"
    (folder / "paper.tex").write_text(preamble + r"\begin{document}\input{table}\end{document}")
    command = ["pdflatex", "-interaction=nonstopmode", "-no-shell-escape", "paper.tex"]
    done = subprocess.run(command, cwd=folder, capture_output=True, timeout=120)
    log = (folder / "paper.log").read_text(errors="replace")
    assert done.returncode == 0 and "Missing character" not in log, log
    assert (folder / "paper.pdf").stat().st_size > 1000


def test_a_row_has_the_final_scores_of_the_setting_that_won_on_the_eval_set(sweep, capsys):
    main([str(sweep)])
    chosen, table = chosen_jobs(sweep, "model"), tex_table(sweep)
    by_test = finished_jobs(sweep).groupby(["model", "lr"])["eval/test/loss"].mean()
    assert {*by_test.groupby("model").idxmin()} != {*zip(chosen.model, chosen.lr, strict=True)}
    titles, *rows = Page(sweep).tables[0]
    shown = {row[0]: dict(zip(titles, row, strict=True)) for row in rows}
    for model, jobs in chosen.groupby("model"):
        for row in (table[model], shown[model]):
            assert (row["setting"], row["seeds"]) == (f"optimizer.lr={jobs.lr.iloc[0]}", "3")
        for key in BETTER:
            mean, std = jobs[key].mean(), jobs[key].std()
            assert numbers(table[model][key]) == pytest.approx([mean, std], abs=6e-4)
            assert shown[model][key] == f"{mean:.5g} ± {std:.2g}"
    for key, direction in BETTER.items():
        best = [chosen.groupby("model")[key].mean().agg(f"idx{direction}")] if direction else []
        assert [model for model, row in table.items() if "textbf" in row[key]] == best
    assert (table["d"]["seeds"], table["d"]["eval/test/loss"]) == ("0", "--")
    assert {*shown["a"]["left out"].split(", ")} == {"1 pruned", "1 failed", "1 preempted"}
    assert "left out: 3 pruned, 2 failed, 1 preempted" in capsys.readouterr().out
    marked = {name for name, row in csv_rows(sweep).items() if row["chosen"] == "True"}
    assert marked == {path.name for path in chosen.path}


def test_the_sweep_says_what_a_method_is(sweep):
    write(sweep / "sweep.json", {"methods": ["optimizer.lr"]})
    main([str(sweep)])
    expected = {str(j.lr): f"model={j.model}" for j in chosen_jobs(sweep, "lr").itertuples()}
    assert {lr: row["setting"] for lr, row in tex_table(sweep).items()} == expected | {"0.3": ""}


def test_with_no_final_set_the_table_says_so(tmp_path, capsys):
    for seed, best in enumerate([1.0, 2.0]):
        make_run(tmp_path / str(seed), best, {"seed": seed})
    main([str(tmp_path)])
    assert "No run has scored evaluator.final_sets" in capsys.readouterr().out
    assert numbers(tex_table(tmp_path)["2"]["best eval/loss"]) == [1.5, 0.707]


def make_seeds(folder, scores, more=lambda lr, seed: {}, **result):
    """`scores` has each rate's best value for seeds 0, 1 and so on. None is a failure."""
    for lr, values in scores.items():
        for seed, value in enumerate(values):
            config = {"seed": seed, "lr": lr} | more(lr, seed)
            status = "failed" if value is None else "finished"
            path = folder / f"job{len(list(folder.glob('job*')))}"
            make_run(path, value or 0.0, config, status=status, **result)


def read_table(folder):
    stored = json.loads(file.read_text()) if (file := folder / "sweep.json").exists() else {}
    sweep = tables.Sweep(read_sweep(folder), stored.get("methods"), stored.get("with_seed", ()))
    (folder / "table.tex").write_text(latex.table(sweep), encoding="utf-8")
    return tables.methods_table(sweep)


@pytest.mark.parametrize(
    ("more", "with_seed"),
    [
        (lambda lr, seed: {"name": f"run{seed}", "number": seed}, []),
        (lambda lr, seed: {"start": f"from/{lr}/{seed:03}.bin"}, []),
        (lambda lr, seed: {"name": "ab"[seed], "both": lr + seed / 7}, ["name", "both"]),
    ],
)
def test_a_key_that_follows_the_seed_makes_no_setting(tmp_path, more, with_seed):
    make_seeds(tmp_path, {0.1: [1.0, 9.0], 0.2: [3.0, 5.0]}, more)
    write(tmp_path / "sweep.json", {"with_seed": with_seed})
    (row,) = read_table(tmp_path)
    assert (row["seeds"], row["best eval/loss"], row["left out"]) == (2, "4 ± 1.4", None)


def test_a_value_that_merely_equals_the_seed_is_a_setting(tmp_path):
    make_seeds(tmp_path, {0: [1.0, 9.0], 1: [7.0, 1.0]})
    (row,) = read_table(tmp_path)
    assert (row["setting"], row["best eval/loss"]) == ("lr=1", "4 ± 4.2")
    make_run(tmp_path / "added", 0.1, {"seed": 2, "lr": 2})
    assert {group.settings["lr"] for group in tables.Sweep(read_sweep(tmp_path)).groups} == {
        0,
        1,
        2,
    }


def test_a_split_that_follows_the_seed_is_no_other_version_of_the_data(tmp_path):
    make_seeds(tmp_path, {0.1: [1.0, 3.0]}, lambda lr, seed: {"seed": seed + 1})
    for seed in range(2):
        write(tmp_path / f"job{seed}/data.json", {"sets": {"train": seed}})
    assert [row["seeds"] for row in read_table(tmp_path)] == [1, 1]
    write(tmp_path / "sweep.json", {"with_seed": ["seed"]})
    assert [row["seeds"] for row in read_table(tmp_path)] == [2]


def test_settings_are_compared_on_the_same_seeds(tmp_path):
    make_seeds(tmp_path / "a", {0.1: [1.0, 9.0], 0.2: [2.0, None], 0.3: [0.5]})
    (row,) = read_table(tmp_path / "a")
    assert row["setting"] == "lr=0.1"
    comment = (tmp_path / "a/table.tex").read_text(encoding="utf-8").splitlines()[0]
    assert comment[0] == "%" and "2 of a setting that lacks seeds, 1 failed" in comment
    make_seeds(tmp_path / "b", {0.1: [1.0, None, 9.0], 0.2: [2.0, 3.0, None]})
    assert read_table(tmp_path / "b")[0]["setting"] == "lr=0.1"


def test_a_repeated_seed_counts_once(tmp_path):
    make_seeds(tmp_path, {0.1: [1.0, 3.0]}, attempts=[attempt(started=9.0)])
    make_seeds(tmp_path, {0.1: [2.0, 2.0]})
    (row,) = read_table(tmp_path)
    assert (row["seeds"], row["best eval/loss"]) == (2, "2 ± 1.4")
    assert row["left out"] == "2 repeating a seed"


def test_each_monitor_has_a_row(tmp_path):
    for metric, mode in (("eval/loss", "min"), ("eval/accuracy", "max")):
        for lr in (0.1, 0.2):
            best = {"metric": metric, "mode": mode, "step": 10, "value": lr}
            config = {"lr": lr, "train": {"monitor": metric}}
            file = make_run(tmp_path / f"{mode}{lr}", config=config) / "result.json"
            write(file, json.loads(file.read_text()) | {"best": best})
    rows = {row["train.monitor"]: row["setting"] for row in read_table(tmp_path)}
    assert rows == {"eval/loss": "lr=0.1", "eval/accuracy": "lr=0.2"}


def test_a_dict_names_a_method_once_and_a_run_is_found_in_any_folder(tmp_path):
    for n in (1, 2):
        record = attempt(command=f"train.py tag={{a:{n}}}")
        run = make_run(tmp_path / f"deep/{n}", n, {"tag": {"a": n}}, [record])
        write(tmp_path / f".jobs/deep_{n}.json", {"folder": str(run), "exit_code": 0})
    write(tmp_path / "sweep.json", {"methods": ["tag"]})
    rows = [(row["tag"], row["setting"], row["best eval/loss"]) for row in read_table(tmp_path)]
    assert rows == [('{"a": 1}', None, 1), ('{"a": 2}', None, 2)]


def test_followers_on_other_data_have_other_curves(tmp_path):
    for seed, more in enumerate([["++follow_timeout=5"], [], ["++data.path=b"]]):
        folder = make_run(tmp_path / str(seed), config={"seed": seed}) / f"follow-{seed}"
        write(folder / "follow.json", {"command": ["eval.py", "++follow=true", *more]})
        write(folder / "metrics.jsonl", {"step": 10, "eval/loss": 1.0})
    names = [key for run in read_sweep(tmp_path) for key in run.curves if "follow" in key]
    assert names == ["follow/eval/loss", "follow/eval/loss", "follow(data.path=b)/eval/loss"]


def test_a_figure_has_the_mean_and_the_band_of_the_finished_runs(sweep, monkeypatch):
    from matplotlib.figure import Figure

    figures, save = {}, Figure.savefig

    def keep(figure, file, **options):
        figures[options["format"]] = figure.axes[0]
        save(figure, file, **options)

    monkeypatch.setattr(Figure, "savefig", keep)
    for path in finished_jobs(sweep).query("lr == 0.2").path:
        result = json.loads((path / "result.json").read_text())
        write(path / "result.json", result | {"status": "pruned"})
    main([str(sweep)])
    assert (sweep / "curves/eval-loss.pdf").read_bytes().startswith(b"%PDF")

    axes, jobs = figures["pdf"], finished_jobs(sweep)
    legend = {line.get_label(): line.get_color() for line in axes.get_legend().legend_handles}
    assert legend.keys() == {"model=a", "model=b", "model=c"}  # all that are left have one rate
    drawn = zip(axes.lines, axes.collections, strict=True)
    by_color = {line.get_color(): (line, band) for line, band in drawn}
    for model, paths in jobs.groupby("model").path:
        rows = pd.concat(pd.read_json(path / "metrics.jsonl", lines=True) for path in paths)
        truth = rows.groupby("step")["eval/loss"].agg(["mean", "std"])
        line, band = by_color[legend[f"model={model}"]]
        np.testing.assert_allclose(line.get_xydata(), truth["mean"].reset_index())
        edges = pd.DataFrame(band.get_paths()[0].vertices).groupby(0)[1].agg(["min", "max"])
        mean, std = truth.dropna().T.to_numpy()
        np.testing.assert_allclose(edges, np.stack([mean - std, mean + std], 1))
    dotted = [line for line in figures["png"].lines if line.get_linestyle() == ":"]
    assert len(dotted) == 24 - len(jobs)


@pytest.mark.services
@pytest.mark.filterwarnings("error")
def test_latex_compiles_any_name(tmp_path):
    names = ["[a]", "*b", r"\input{/none} %", "50% $x_1^2$ & #~{", "a\n\nb\x1b", "--<|>\"'`"]
    names += ["Gödel ñ ß ł", "β=Ω", "猫 🐈 ą", "".join(map(chr, range(0xA0, 0x250)))]
    for number, name in enumerate(names):
        final = {"step": 1, "metrics": {f"eval/{names[3]}/猫": -(10.0 ** (3 * number - 12))}}
        record = attempt(command="train.py model=x", choices={"model": name})
        rows = [{"step": 1, names[3]: 1.0, "猫": 1.0, "犬": 1.0}]
        make_run(tmp_path / str(number), attempts=[record], final=final, rows=rows)
    main([str(tmp_path)])
    compile_table(tmp_path)
    rows = tex_table(tmp_path).keys()
    assert len(rows) == len(names) and len(list(tmp_path.glob("curves/*.pdf"))) == 3
    assert {r"G\"{o}del \~{n} ß ł", r"$\beta$=$\Omega$", "{[}a]"} <= rows
