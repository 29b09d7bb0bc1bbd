"""No value is narrowed or dropped in silence, from a source to the task or on to a metric."""

import json

import numpy as np
import pytest

from tests.harness import PLAIN, Run, backends, needs
from tests.samples.plain import Softmax
from tests.samples.sources import Blobs, blobs
from trainkeel.data import Data
from trainkeel.data.inspection import adapt
from trainkeel.data.reading import read
from trainkeel.loggers import Logger
from trainkeel.stats import Image, Mean, Sum, Summary, Text


class Timed(Blobs):
    """Each example lasts 30 seconds, by two Unix times."""

    def __getitem__(self, index):
        inputs, label = super().__getitem__(index)
        return {"inputs": inputs, "label": label, "times": 1.7e9 + index + np.array([0.0, 30.0])}


class TimedStream:
    def __init__(self, size, seed=0):
        self.source, self.at = Timed(size, seed), 0

    def __iter__(self):
        while self.at < len(self.source):
            self.at += 1
            yield self.source[self.at - 1]

    def state_dict(self):
        return self.at

    def load_state_dict(self, state):
        self.at = state


class Lasting(Softmax):
    def seconds(self, batch):
        return {"seconds": Mean.of(np.diff(batch["times"])[:, 0], batch["mask"])}

    def train_step(self, state, batch, rng):
        state, stats = super().train_step(state, batch, rng)
        return state, stats | self.seconds(batch)

    def eval_step(self, model, batch):
        return super().eval_step(model, batch) | self.seconds(batch)


class LikeATensor:
    shape, dtype = (), "float32"

    def __init__(self, value):
        self.value = value

    def detach(self):
        return self

    def numpy(self, force):
        return np.asarray(self.value)


class AsTensor(Sum):
    def compute(self):
        return LikeATensor(self.value)


class Telling(Softmax):
    def train_step(self, state, batch, rng):
        state, stats = super().train_step(state, batch, rng)
        return state, stats | ({"once": Text("step 3")} if state["count"] == 3 else {})

    def eval_step(self, model, batch):
        mask, labels = batch["mask"], np.eye(10)[batch["label"]]
        return super().eval_step(model, batch) | {
            "sample": Text("a cat"),
            "picture": Image(np.eye(2)),
            "rows": AsTensor(mask.sum()),
            "examples": Sum(2 * mask.sum()),
            "by_class": Mean((labels * mask[:, None]).sum(0), (labels * mask[:, None]).sum(0)),
        }


class Summaries(Logger):
    def start(self, run):
        self.file = (run.folder / "summaries").open("a", buffering=1)

    def write(self, step, values):
        print(*(f"{step}:{k}" for k, v in values.items() if isinstance(v, Summary)), file=self.file)


def timed(kind):
    targets = (f"data.{part}._target_={__name__}.{kind}" for part in ("train", "eval"))
    return *PLAIN, *blobs(train=2000), *targets, f"task._target_={__name__}.Lasting"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "more"),
    [("Timed", "data.workers=1"), ("TimedStream", "seed=0")],
)
def test_float64_is_kept_when_asked_and_else_named(kind, more, tmp_path):
    narrowed, kept = (Run(tmp_path / name, *timed(kind), more) for name in ("narrowed", "kept"))
    output = narrowed.train().output
    assert output.count("Warning: The data's times is float64") == 1
    assert "data.keep_dtypes=[times]" in output
    assert narrowed.result["metrics"]["eval/seconds"] != 30
    assert "is float64" not in kept.train("+data.keep_dtypes=[times]").output
    assert {*kept.curve("train/seconds").values(), *kept.curve("eval/seconds").values()} == {30}


@pytest.mark.slow
def test_a_misspelt_field_is_refused(tmp_path):
    run = Run(tmp_path / "run", *timed("Timed"), "data.keep_dtypes=[time]")
    assert "Did you mean times?" in run.train(code=2).output


@needs("datasets")
def test_hugging_faces_float64_is_kept_when_asked():
    import datasets

    rows = datasets.Dataset.from_dict({"inputs": [[1.7e9 + 1]], "label": [0]})
    source = adapt(Data(rows, None), ["inputs"]).train
    source.keep_dtypes = ["inputs"]
    assert read(source, [0])["inputs"].item() == 1.7e9 + 1


@pytest.mark.slow
def test_summaries_tensors_and_arrays_of_means_get_where_they_belong(tmp_path):
    job = f"task._target_={__name__}.Telling", f"+logger.mine._target_={__name__}.Summaries"
    run = Run(tmp_path / "run", *PLAIN, *job)
    run.train()
    seen = (run.dir / "summaries").read_text().split()
    assert {"7:train/once", "20:eval/sample", "20:eval/picture", "40:eval/sample"} <= set(seen)
    found = run.result["metrics"]
    assert [found[f"eval/{key}"] for key in ("rows", "examples", "task_examples")] == [
        360,
        360,
        720,
    ]
    (path,) = run.dir.glob("evals/eval/40-*/result.json")
    assert json.loads(path.read_text())["metrics"]["by_class"] == [1.0] * 10


def arrays_of(framework):
    if framework == "torch":
        import torch

        return lambda values, dtype: torch.tensor(values).to(getattr(torch, dtype))
    import jax.numpy as jnp

    return (jnp if framework == "jax" else np).asarray


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["numpy", *backends()])
@pytest.mark.parametrize(
    ("values", "weights"),
    [("bfloat16", "bfloat16"), ("float16", "bool"), ("float32", "int32"), ("uint8", "uint8")],
)
def test_a_mean_is_exact_in_any_type_and_ignores_nan_of_weight_0(framework, values, weights):
    array = arrays_of(framework)
    ignored = 7 if values == "uint8" else float("nan")
    weight = 1 if weights == "bool" else 3
    mean = Mean.of(array([201] * 999 + [ignored], values), array([weight] * 999 + [0], weights))
    assert (float(mean.total), float(mean.weight)) == (201 * 999 * weight, 999 * weight)
