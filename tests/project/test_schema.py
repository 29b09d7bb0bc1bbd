"""conf/schema.json, as an editor uses it."""

import json

import pytest
from omegaconf import OmegaConf

from tests.harness import ROOT, python

jsonschema = pytest.importorskip("jsonschema")

PATH = ROOT / "conf" / "schema.json"


def problems(text):
    schema = json.loads(PATH.read_text())
    jsonschema.Draft7Validator.check_schema(schema)
    config = OmegaConf.to_container(OmegaConf.create(text))
    return [error.message for error in jsonschema.Draft7Validator(schema).iter_errors(config)]


def test_it_is_current(tmp_path):
    def rules(path):  # a comment reworded in conf/ shouldn't fail the tests
        return json.loads(path.read_text(), object_hook=lambda node: node | {"description": None})

    python("tools/config_schema.py", tmp_path / "schema.json")
    assert rules(PATH) == rules(tmp_path / "schema.json"), "Run make schema."


def test_every_file_that_it_is_wired_to_passes():
    wiring = json.loads((ROOT / ".vscode" / "settings.json").read_text())["yaml.schemas"]
    paths = [path for pattern in wiring["./conf/schema.json"] for path in ROOT.glob(pattern)]
    assert ROOT / "conf" / "train.yaml" in paths
    assert {path: found for path in paths if (found := problems(path.read_text()))} == {}


@pytest.mark.parametrize(
    "text", ["sed: 3", "train: {stepz: 1}", "train: {steps: -1}", "train: {precision: fp8}"]
)
def test_a_mistake_is_flagged(text):
    assert problems(text)


@pytest.mark.parametrize(
    "text", ["train: {steps: '${vars.n}'}", "seed: ???", "model: {my_own_argument: 3}"]
)
def test_what_hydra_allows_is_not(text):
    assert not problems(text)
