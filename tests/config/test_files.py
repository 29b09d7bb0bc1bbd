"""Config files, as editors save them."""

import shutil

import pytest
import yaml

from tests.harness import ROOT, Run
from trainkeel.config.compose import FileConfigSource

CLEAN = """# @package _global_
defaults: [plain, _self_]
train: {steps: 20, skip_steps: [10]}
schedule: {warmup_steps: 10}
# café
"""
FORMS = {
    "mark": CLEAN.encode("utf-8-sig"),
    "dashes": f"---\n{CLEAN}".encode(),
    "windows": f"---\n{CLEAN}".replace("\n", "\r\n").encode("utf-8-sig"),
    "numbers": CLEAN.replace("20", "2e1").replace("10", "010").encode(),
}


def with_experiment(folder, content):
    conf = shutil.copytree(ROOT / "tests/samples/conf", folder / "conf")
    (conf / "experiment/mine.yaml").write_bytes(content)
    return Run(folder / "run", f"--config-dir={conf}", "experiment=mine")


def test_each_form_reads_as_the_clean_file(tmp_path):
    def read(content):
        (tmp_path / "a.yaml").write_bytes(content)
        result = FileConfigSource("main", f"file://{tmp_path}").load_config("a")
        return result.header, result.config

    for content in FORMS.values():
        assert read(content) == read(CLEAN.encode())


@pytest.mark.slow
def test_counts_with_exponents_and_leading_zeros_train(tmp_path):
    run = with_experiment(tmp_path, FORMS["numbers"])
    run.train()
    saved = yaml.safe_load((run.dir / "config.yaml").read_text())
    assert repr((saved["train"]["steps"], saved["schedule"]["warmup_steps"])) == "(20, 10)"


@pytest.mark.parametrize(
    ("content", "fix"),
    [
        (b"train: {steps: 7}", "# @package _global_"),
        (CLEAN.encode("cp1252"), "UTF-8"),
        (CLEAN.encode("utf-16"), "UTF-8"),
    ],
    ids=["no header", "cp1252", "utf-16"],
)
def test_a_file_that_cant_be_used_is_named_with_the_fix(content, fix, tmp_path):
    run = with_experiment(tmp_path, content)
    (line,) = run.train(code=2).output.splitlines()
    assert "experiment/mine.yaml" in line and fix in line
    assert not run.dir.exists()


def test_numbers_are_read_as_in_yaml_1_2(tmp_path):
    right = {"010": 10, "-010": -10, "08": 8, "0_10": 10, "0o17": 15, "0x1F": 31, "1_000": 1000}
    right |= {
        "0": 0,
        "1:30": "1:30",
        "1:30.5": "1:30.5",
        "'010'": "010",
        "2024-01-02": "2024-01-02",
    }
    right |= {"-.5": -0.5, ".5e3": 500.0, "010.5": 10.5, "1e-3": 0.001, "1.2.3": "1.2.3"}
    (tmp_path / "a.yaml").write_text("all:\n" + "".join(f"- {text}\n" for text in right))
    read = FileConfigSource("main", f"file://{tmp_path}").load_config("a").config.all
    assert repr(list(read)) == repr(list(right.values()))


def test_a_target_that_wants_an_integer_gets_one():
    from trainkeel.config.build import build

    def made(**keys):
        return build("x", {"_target_": f"{__name__}.sizes", **keys})

    assert repr(made(count=1e4, scale=1e4)) == "(10000, 10000.0)"


def sizes(count: int, scale: float):
    return count, scale
