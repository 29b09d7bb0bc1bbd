import random
import re

from trainkeel.config.compose import quote
from trainkeel.sweep.job import folder_name, identity

ODD = [
    "",
    ".",
    "..",
    "../../x",
    "/",
    "a b",
    "a/b",
    "a-b",
    "A-b",
    "é",
    "è",
    "*",
    "[1,2]",
    "\n",
    "-rf",
]


def name(overrides, varied, parent):
    return folder_name(identity(overrides, varied, "train"), varied, parent)


def test_odd_and_long_values_give_distinct_plain_names(tmp_path):
    rng = random.Random(0)
    values = {*ODD, *("".join(rng.choices(ODD, k=rng.choice([2, 500]))) for _ in range(300))}
    keys = [f"vars.k{n}" for n in range(20)]
    names = {name([f"+{key}={value}" for key in keys], keys, tmp_path) for value in values}
    assert len({found.lower() for found in names}) == len(values)
    for found in names:
        assert re.fullmatch(r"\w[\w.-]{,120}", found, re.ASCII)
        assert quote(f"sweeps/{found}") == f"sweeps/{found}"


def test_order_and_circumstances_don_t_matter_but_values_do(tmp_path):
    first = name(["seed=0", "model=cnn"], ["seed"], tmp_path)
    assert name(["model=cnn", "train.time_limit=5", "++seed=0"], ["seed"], tmp_path) == first
    assert name(["seed=0", "model=mlp"], ["seed"], tmp_path) != first
    assert len({name([f"logger={x}"], ["logger"], tmp_path) for x in ("csv", "none")}) == 2


def test_a_job_keeps_its_folder_when_another_key_begins_to_vary(tmp_path):
    first = name(["seed=0", "model=cnn"], ["seed"], tmp_path)
    (tmp_path / first).mkdir()
    assert name(["seed=0", "model=cnn"], ["seed", "model"], tmp_path) == first
