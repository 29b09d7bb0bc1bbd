"""Runs docs/recipes/mnist1d.md, and compares its table with pandas on the run folders."""

import re
import shlex
import sys

import pandas as pd
import pytest

from tests.documented import DOCS
from tests.harness import ROOT, Run, needs, started
from tests.report.test_paper import compile_table, numbers, tex_table

pytestmark = [pytest.mark.slow, needs("mnist1d", "matplotlib")]

PUBLISHED = {"logistic": 0.32, "mlp": 0.68, "cnn": 0.94, "gru": 0.91}
TEST = "eval/test/accuracy"


def run_page(folder, replacements):
    """Returns the finished jobs and the number of pruned ones, once the table has been checked."""
    page = (DOCS / "recipes/mnist1d.md").read_text(encoding="utf-8")
    _install, script = re.findall(r"```sh\n(.*?)```", page, re.DOTALL)
    for old, new in replacements.items():
        assert old in script
        script = script.replace(old, new)
    (folder / "train.py").symlink_to(ROOT / "train.py")
    programs = f'python() {{ {shlex.quote(sys.executable)} "$@"; }}\n'
    programs += 'trainkeel() { python -m trainkeel "$@"; }\n'
    with started("bash", "-e", "-c", programs + script, cwd=folder) as process:
        print(process.wait(deadline=3000).output)

    sweep = folder / "sweeps/mnist1d"
    runs = [Run(path.parent) for path in sweep.glob("*/result.json")]
    jobs = pd.DataFrame(
        {"model": run.attempts[-1]["choices"]["model"]} | run.result["final"]["metrics"]
        for run in runs
        if run.result["status"] == "finished"
    )
    table = tex_table(sweep)
    assert table.keys() == {f"mnist1d/{name}" for name in PUBLISHED}
    for model, scores in jobs.groupby("model")[TEST]:
        expected = [scores.mean(), scores.std()][: len(scores)]
        assert numbers(table[model][TEST]) == pytest.approx(expected, abs=6e-5)
        assert table[model]["seeds"] == str(len(scores))
    assert set(jobs["eval/test/examples"]) == {1000}
    assert (sweep / "curves/eval-accuracy.pdf").exists()
    return jobs, sum(run.result["status"] == "pruned" for run in runs)


@pytest.mark.services
def test_a_short_form_of_the_page(tmp_path):
    shorter = {"0.003,0.03,0.3": "0.00001,0.03", "seed=0,1,2": "seed=0 train.steps=200"}
    jobs, pruned = run_page(tmp_path, shorter | {"[1500]": "[100]"})
    assert (len(jobs), pruned) == (4, 4) and jobs[TEST].min() > 0.2  # twice a guess's
    compile_table(tmp_path / "sweeps/mnist1d")


@pytest.mark.exhaustive
@pytest.mark.timeout(3600)
def test_the_page_reproduces_the_published_table(tmp_path):
    jobs, pruned = run_page(tmp_path, {})
    assert (len(jobs), pruned) == (12, 24)
    means = jobs.groupby("model")[TEST].mean()
    assert all(means[f"mnist1d/{name}"] >= score - 0.02 for name, score in PUBLISHED.items()), means
