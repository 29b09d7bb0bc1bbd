"""The recipes for a text and an image classifier, on tiny models."""

import csv
import importlib.util
import json
import re
import shlex
import shutil
import sys
from unittest.mock import ANY

import numpy as np
import pytest

from tests.harness import ROOT, Run, needs, needs_backend
from tests.project.checkouts import Checkout
from tests.samples import classifiers
from tests.samples.classifiers import reviews, write_csv, write_images
from trainkeel import UsageError
from trainkeel.drill import run_drill

pytestmark = [needs_backend("torch"), pytest.mark.slow]
exhaustive = pytest.mark.exhaustive
needs_text = needs("transformers", "pyarrow")

# The image recipe with a model of two layers, since timm isn't in the tests' environment.
WITHOUT_TIMM = (
    *("experiment=image_classifier", "~model._needs_", "~model.name", "data.size=4"),
    *("model._target_=tests.samples.classifiers.body_and_head", "hooks.thaw.after=3"),
)


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return classifiers.tiny_distilbert(tmp_path_factory.mktemp("bert"))


@pytest.fixture
def text_job(bert, tmp_path):
    path = write_csv(tmp_path / "reviews.csv", ["text", "label"], reviews(200))
    return "experiment=text_classifier", f"model.name={bert}", f"data.path={path}"


@needs_text
@pytest.mark.parametrize("processes", [1, pytest.param(2, marks=exhaustive)])
def test_text_is_scored_and_predicted_as_by_transformers(processes, bert, text_job, tmp_path):
    import torch
    from safetensors.torch import load_file
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    tested = list(reviews(41, seed=1))
    test = write_csv(tmp_path / "test.csv", ["text", "label"], tested)
    run = Run(tmp_path / "run", *text_job, "optimizer.lr=0.01", "evaluator.every=12")
    run.train(f"data.test_path={test}", f"cluster.processes={processes}", "train.epochs=5")
    new = write_csv(tmp_path / "new.csv", ["text"], ([text] for text, _ in tested))
    run.predict(new, tmp_path / "out.csv", "checkpoint=best", f"cluster.processes={processes}")

    model = AutoModelForSequenceClassification.from_pretrained(bert, num_labels=2)
    model.load_state_dict(load_file(run.dir / "best.safetensors"))
    coder = AutoTokenizer.from_pretrained(bert)
    with torch.no_grad():  # one at a time, so with no padding
        logits = torch.cat(
            [model(coder(t, return_tensors="pt").input_ids).logits for t, _ in tested]
        )
    labels = torch.tensor([label == "liked" for _, label in tested]).long()
    final, loss = run.result["final"]["metrics"], torch.nn.functional.cross_entropy(logits, labels)
    assert final["eval/test/loss"] == pytest.approx(loss.item(), abs=1e-5)
    accuracy = (logits.argmax(-1) == labels).double().mean().item()
    assert final["eval/test/accuracy"] == pytest.approx(accuracy) and accuracy > 0.9
    assert len(run.curve("eval/test/loss")) == 1
    names = [["'=disliked", "liked"][index] for index in logits.argmax(-1)]
    assert read_csv(tmp_path / "out.csv") == [
        {"row": str(row), "text": text, "prediction": names[row - 1], "probability": ANY}
        for row, (text, _) in enumerate(tested, 1)
    ]
    found = [float(row["probability"]) for row in read_csv(tmp_path / "out.csv")]
    assert found == pytest.approx(logits.softmax(-1).amax(-1).tolist(), abs=1e-5)


@needs_text
def test_the_text_sets_divide_the_file_and_a_batch_is_as_long_as_its_longest(
    bert, tmp_path, caplog
):
    from starter.data.labelled_text import labelled_text

    caplog.set_level("INFO")
    rows = [("a" if i % 4 else "B", f"{'food ' * (i % 10)}{i}") for i in range(100)]
    path = str(write_csv(tmp_path / "own.csv", ["kind", "body"], rows))
    data = labelled_text(path, str(bert), "body", "kind", test_fraction=0.2, max_length=10)
    assert {name: len(s) for name, s in data.sets.items()} == {"train": 70, "eval": 10, "test": 20}
    found = [(data.class_names[e["label"]], e["text"]) for s in data.sets.values() for e in s]
    assert sorted(found) == sorted(rows)
    assert sum(example["label"] for example in data.evals["test"]) == 5
    assert "20 texts are cut" in caplog.text

    data = labelled_text(path, str(bert), "body", derived=data.derived, predict_path=path)
    batch = data.eval.collate([data.eval[0], data.eval[2]])
    assert batch["inputs"].tolist() == [[1, 0, 3, 2, 2], [1, 8, 8, 0, 3]]
    assert batch["attention_mask"].tolist() == [[1, 1, 1, 0, 0], [1] * 5] and "label" not in batch


@needs_text
@pytest.mark.parametrize(
    ("content", "keys", "warning"),
    [
        ("a\t#1 food\nb\tgood, cheap\na\tcold\nb\tkind\n", {"text": 1, "label": 0}, ""),
        ('text\tlabel\n"one\ta\ntwo\tb\n3"\ta\n4\tb\n', {"quoting": False}, ""),
        ("label,text,,\na,one,,\nb,two, more,\na,3,,\nb,4,,\n", {}, "columns with no name"),
        ("text,label\n1,a\n2,b\n3,a\n4,b\n5,\n", {"missing": "drop"}, "dropping 1 of 5"),
    ],
)
def test_texts_are_read_as_a_table_is(content, keys, warning, bert, tmp_path, caplog):
    from starter.data.labelled_text import labelled_text

    (path := tmp_path / "a.txt").write_text(content)
    data = labelled_text(str(path), str(bert), eval_fraction=0, test_fraction=0, **keys)
    assert [example["label"] for example in data.train] == [0, 1, 0, 1] and warning in caplog.text
    again = labelled_text("", str(bert), derived=data.derived, predict_path=str(path), **keys)
    assert [e["text"] for e in again.eval][:4] == [e["text"] for e in data.train]


@needs_text
@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"text": "txet"}, "'txet'"),
        ({"label": "stars"}, "has no column 'stars'"),
        ({"eval_path": "other.csv"}, "row 2, column 'label': training has no label 'unsure'"),
        ({"test_fraction": 0.9}, "must add up to less than 1"),
        ({"max_length": 129}, "Lower data.max_length"),
        ({"tokenizer": "./gone"}, "Set model.name"),
    ],
)
def test_text_refusals(keys, message, bert, text_job, tmp_path, monkeypatch):
    from starter.data.labelled_text import labelled_text

    monkeypatch.chdir(tmp_path)
    write_csv(tmp_path / "other.csv", ["text", "label"], [("food", "unsure")])
    with pytest.raises(UsageError, match=message):
        labelled_text(**{"path": "reviews.csv", "tokenizer": str(bert)} | keys)


def test_the_head_trains_first_and_then_all_at_a_lower_rate(tmp_path):
    import torch
    from PIL import Image
    from safetensors.torch import load_file, save_file

    classes = write_images(tmp_path / "images", 8)
    shutil.copytree(tmp_path / "images", tmp_path / "held")
    model = classifiers.body_and_head(2)
    save_file(model.state_dict(), tmp_path / "start.safetensors")
    run = Run(
        tmp_path / "run",
        *(*WITHOUT_TIMM, f"data.path={tmp_path}/images", f"data.eval_path={tmp_path}/held"),
        *("data.flip=false", "train.batch_size=8", "train.steps=7", "train.log_every=1"),
        *("schedule=constant", "schedule.warmup_steps=0", "optimizer.weight_decay=0.1"),
    )
    run.train(f"run.init_from={tmp_path}/start.safetensors")

    images = [Image.open(tmp_path / "images" / name).resize((4, 4)) for name in classes]
    inputs = torch.tensor(np.array(images)) / 255
    labels = torch.tensor([kind == "red" for kind in classes.values()]).long()
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.1)
    for step in range(7):
        model.body.requires_grad_(step >= 3)
        optimizer.param_groups[0]["lr"] = 0.001 if step >= 3 else 0.005
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    torch.testing.assert_close(load_file(run.dir / "model.safetensors"), model.state_dict())
    assert list(run.curve("train/lr/body").values()) == pytest.approx([0] * 3 + [0.001] * 4)


@pytest.mark.skipif(bool(importlib.util.find_spec("timm")), reason="needs timm to be missing")
def test_a_missing_extra_is_named(tmp_path):
    run = Run(tmp_path / "run", "experiment=image_classifier", f"data.path={tmp_path}")
    assert "pip install -e '.[timm]'" in run.train(code=2).output
    assert not run.dir.exists()


@exhaustive
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("recipe", [pytest.param("text", marks=needs_text), "image"])
def test_the_recipe_passes_the_drill(recipe, request, tmp_path):
    write_images(tmp_path / "images", 100)
    images = *WITHOUT_TIMM, f"data.path={tmp_path}/images"
    job = images if recipe == "image" else request.getfixturevalue("text_job")
    verdicts = run_drill(list(job), folder=tmp_path, show=print)
    assert {verdict.status for verdict in verdicts} == {"pass"}, verdicts


# Prints the probabilities that timm and its own transform give, with a run's weights.
BY_TIMM = """
import json, sys, timm, torch, PIL.Image, safetensors.torch
weights, *files = sys.argv[1:]
model = timm.create_model("resnet18.a1_in1k", num_classes=2).eval()
model.load_state_dict(safetensors.torch.load_file(weights))
config = timm.data.resolve_model_data_config(model) | {"input_size": (3, 16, 16), "crop_pct": 1}
transform = timm.data.create_transform(**config)
inputs = torch.stack([transform(PIL.Image.open(file)) for file in files])
print(json.dumps(model(inputs).softmax(-1).amax(-1).tolist()))
"""


def follow_page(name, checkout, *shorter):
    """Runs a page's commands in a new environment. `shorter` is added to the one that trains."""
    checkout.run(sys.executable, "-m", "venv", ".venv")
    page = (ROOT / "docs" / "recipes" / f"{name}.md").read_text()
    for line in re.search(r"```sh\n(.*?)```", page, re.DOTALL)[1].splitlines():
        program, *args = shlex.split(line)
        more = shorter if "train.py" in args else ()
        checkout.run(f".venv/bin/{program}", *args, *more, deadline=3000)
    return read_csv(checkout.path / "predictions.csv")


@pytest.mark.install
@pytest.mark.timeout(7200)
def test_the_page_on_images(tmp_path):
    checkout = Checkout.of_working_tree(tmp_path)
    write_images(tmp_path / "pets", 80)
    new = write_images(tmp_path / "new_photos", 9, seed=1, by_class=False)
    shorter = "data.size=16", "train.steps=40", "hooks.thaw.after=20"
    rows = follow_page("image-classifier", checkout, *shorter)
    assert {row["file"]: row["prediction"] for row in rows} == new

    files = [f"new_photos/{row['file']}" for row in rows]
    output = checkout.run(".venv/bin/python", "-c", BY_TIMM, "runs/pets/best.safetensors", *files)
    expected = json.loads(output.splitlines()[-1])
    assert [float(row["probability"]) for row in rows] == pytest.approx(expected, abs=1e-5)


@pytest.mark.install
@pytest.mark.timeout(7200)
def test_the_page_on_text(tmp_path):
    checkout, new = Checkout.of_working_tree(tmp_path), list(reviews(6, seed=1))
    write_csv(tmp_path / "reviews.csv", ["text", "label"], reviews(200))
    write_csv(tmp_path / "new.csv", ["text"], ([text] for text, _ in new))
    rows = follow_page("text-classifier", checkout)
    assert [(row["text"], row["prediction"].lstrip("'")) for row in rows] == new
