"""A source's `collate`: lengths that vary, nested fields and strings."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.data.uneven import PAD, WORDS, Joined, Padded, Streamed, sentence
from tests.documented import run_example
from tests.harness import Run, needs_backend
from trainkeel.base.errors import RunError, UsageError
from trainkeel.base.faults import Fault
from trainkeel.cluster import Peers
from trainkeel.data import ArraySource, Data
from trainkeel.data.batches import Layout, Shuffled, eval_batches
from trainkeel.data.feed import EvalFeed, TrainFeed
from trainkeel.data.inspection import inspect_data, probed
from trainkeel.data.opening import FirstExamples, open_source
from trainkeel.drill import run_drill

exhaustive = pytest.mark.exhaustive


def opened(source, global_batches=True):
    return probed(open_source(source, "eval", Peers()), global_batches)


def padded(rows, length, filler, left=False):
    widths = [(length - len(row), 0) if left else (0, length - len(row)) for row in rows]
    return np.stack(
        [np.pad(r, w, constant_values=filler) for r, w in zip(rows, widths, strict=True)]
    )


# Each gives the fields of some rows of tokens, in a batch whose longest field is `n` long.
STYLES = {
    "right": lambda rows, n: {"ids": padded(rows, n, 99), "targets": padded(rows, n, -100)},
    "left": lambda rows, n: {
        "ids": padded(rows, n, 99, left=True),
        "types": padded([0 * row for row in rows], n, 0, left=True),
        "real": padded([row >= 0 for row in rows], n, False, left=True),
    },
    "one shorter": lambda rows, n: {
        "ids": padded(rows, n, 99),
        "next": padded([row[1:] for row in rows], n - 1, -1),
    },
    "square": lambda rows, n: {
        "pairs": np.stack(
            [np.pad(np.outer(r, r), (0, n - len(r)), constant_values=7) for r in rows]
        )
    },
}


class Styled(Padded):
    def __init__(self, style, **attributes):
        vars(self).update(attributes, size=60, style=style)

    def collate(self, examples):
        rows = [example["tokens"] for example in examples]
        return self.style(rows, max(map(len, rows)))


def longest_rows(start):
    rows = [sentence(index)["tokens"] for index in range(start, start + 2)]
    return rows, max(map(len, rows))


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize(
    ("attributes", "buckets"),
    [({}, [8, 16, 32]), ({"max_length": 31}, [8, 16, 31]), ({"length_buckets": [5, 20]}, [5, 20])],
)
def test_a_bucket_is_padded_as_collate_would_pad_it(style, attributes, buckets):
    items = list(eval_batches(opened(Styled(STYLES[style], **attributes)), Layout(2), 0, None, 99))
    lengths = []
    for start, item in zip(range(0, 60, 2), items, strict=True):
        rows, longest = longest_rows(start)
        lengths.append(next((bucket for bucket in buckets if bucket >= longest), longest))
        assert item.new_shape == (lengths.count(lengths[-1]) == 1)
        for name, expected in STYLES[style](rows, lengths[-1]).items():
            np.testing.assert_array_equal(item.batch[name], expected, strict=True)
    assert set(buckets) <= set(lengths)


@pytest.mark.parametrize(
    "style",
    [
        lambda rows, n: {"ids": padded(rows, n, 0), "causal": np.tri(n)[None].repeat(len(rows), 0)},
        lambda rows, n: {"ids": np.stack([np.resize(row, n) for row in rows])},
        lambda rows, n: {"ids": padded(rows, n, 99), "other": padded(rows, n, 99, left=True)},
    ],
)
def test_padding_that_is_not_one_constant_is_left_alone(style, caplog, monkeypatch):
    monkeypatch.setattr("trainkeel.data.batches.MANY_SHAPES", 10)
    items = eval_batches(opened(Styled(style)), Layout(2))
    for start, item in zip(range(0, 60, 2), items, strict=True):
        for name, expected in style(*longest_rows(start)).items():
            np.testing.assert_array_equal(item.batch[name], expected)
    assert caplog.text.count("each is compiled") == 1


def test_the_documented_source_is_bucketed_though_it_shifts_after_padding():
    source = opened(run_example("sources.md", "class Sentences")["Sentences"](200))
    assert inspect_data(Data(source, None)).shapes["inputs"] == (100,)
    items = list(eval_batches(source, Layout(1)))
    assert {item.batch["inputs"].shape[1] for item in items} == {8, 16, 32, 64, 100}
    for index, item in enumerate(items):
        name, tokens = source[index]
        assert item.batch["targets"][item.batch["weights"]].tolist() == tokens[1:].tolist()
        assert item.texts == {"name": [name]}


@pytest.mark.parametrize("global_batches", [True, False])
@pytest.mark.parametrize("kind", [Padded, Streamed])
def test_the_ranks_parts_hold_each_example_once(kind, global_batches):
    rng = np.random.default_rng(0)
    for _ in range(8):
        count, size, ranks, multiple = rng.integers(1, [40, 14, 5, 4]).tolist()
        layouts = [Layout(size, rank, ranks, multiple) for rank in range(ranks)]
        feeds = [EvalFeed(opened(kind(count), global_batches), own, None, None) for own in layouts]
        names, rows = [], []
        for parts in zip(*(feed.items() for feed in feeds), strict=True):
            shapes = {part.batch["words"]["ids"].shape for part in parts}
            assert {shape[0] for shape in shapes} == {layouts[0].rows}
            assert len(shapes) == 1 or not global_batches
            for batch, _, texts, *_ in parts:
                names += texts["words.name"]
                rows += [r[r != PAD].tolist() for r in batch["words"]["ids"][batch["mask"] > 0]]
        assert names == [sentence(index)["name"] for index in range(count)]
        assert rows == [sentence(index)["tokens"].tolist() for index in range(count)]


def test_strings_and_nesting_need_no_collate():
    examples = [{"inputs": {"a": [i, i], "b": 0.5}, "file": f"{i}\udcff.png"} for i in range(3)]
    first, last = eval_batches(examples, Layout(2))
    assert (first.texts["file"][1], last.texts) == ("1\\udcff.png", {"file": ["2\\udcff.png"]})
    assert last.batch["inputs"]["a"].tolist() == [[2, 2], [2, 2]] and "file" not in last.batch
    assert last.batch["inputs"]["b"].dtype == np.float32
    assert inspect_data(Data(examples, None)).shapes == {"inputs.a": (2,), "inputs.b": ()}
    (item,) = eval_batches(ArraySource({"x": np.arange(2), "id": np.array(["a", "b"])}), Layout(3))
    assert item.texts == {"id": ["a", "b"]}


def test_an_overfitted_batch_is_collated():
    spec = inspect_data(Data(FirstExamples(opened(Padded(30)), 4), None))
    assert spec.shapes == {"words.ids": (None,), "score": ()}


def test_what_cannot_work_names_its_fix():
    with pytest.raises(RunError, match=r"example 1: .* collate\(examples\)"):
        next(eval_batches([{"inputs": [1]}, {"inputs": [1, 2]}], Layout(2)))
    with pytest.raises(RunError, match="'label' isn't numeric"):
        next(eval_batches([([1], "cat")], Layout(2)))
    with pytest.raises(RunError, match="collate failed: ZeroDivisionError"):
        opened(Styled(lambda rows, n: 1 / 0))
    with pytest.raises(RunError, match="give name as a list"):
        opened(Styled(lambda rows, n: {"name": "one for all"}))
    with pytest.raises(UsageError, match="another name"):
        inspect_data(Data(opened(Styled(lambda rows, n: {"mask": padded(rows, n, 0)})), None))
    with pytest.raises(RunError, match="its target is 10, but 10 classes"):
        list(eval_batches(opened(Styled(STYLES["right"])), Layout(2), num_classes=10))
    with pytest.raises(UsageError, match=r"count with no row .* train\.microbatches=1"):
        TrainFeed(Data(opened(Joined(9)), None), Layout(4, 0, 1, 2, 2), 0, Peers(), 0)
    divided = open_source(Streamed(20), "eval", Peers())
    divided.divided = True
    with pytest.raises(UsageError, match="padded to one length"):
        probed(divided, True)


TRAIN, HELD_OUT, SIZE, STEPS, LR = 120, 23, 5, 20, 0.5


def job(backend, kind="Padded"):
    here = "tests.data.uneven"
    return (
        *(f"backend={backend}", "data=custom", f"model._target_={here}.model", "~model.hidden"),
        *("~model.dropout", f"task._target_={here}.task", "+task.framework=${backend.framework}"),
        *(f"data.{part}._target_={here}.{kind}" for part in ("train", "eval")),
        *(f"+data.train.size={TRAIN}", f"+data.eval.size={HELD_OUT}", f"train.steps={STEPS}"),
        *(f"train.batch_size={SIZE}", "train.log_every=1", "evaluator.batch_size=7"),
        *("optimizer=sgd", f"optimizer.lr={LR}", "optimizer.momentum=0", "schedule=constant"),
        *("schedule.warmup_steps=0", "evaluator.predictions=true", "evaluator.save_every=1"),
    )


def assert_as_by_hand(run, order):
    def shares(indices):
        examples = [sentence(index) for index in indices]
        counts = np.stack([np.bincount(e["tokens"], minlength=WORDS) for e in examples])
        return counts / counts.sum(1, keepdims=True), np.array([e["score"] for e in examples])

    values, losses = np.zeros(WORDS), []
    for indices in order.reshape(STEPS, SIZE):
        x, y = shares(indices)
        losses.append(np.mean((x @ values - y) ** 2))
        values = values - LR * 2 * x.T @ (x @ values - y) / SIZE
    np.testing.assert_allclose(list(run.curve("train/loss").values()), losses, rtol=1e-4)
    np.testing.assert_allclose(
        load_file(run.dir / "model.safetensors")["values"], values, atol=1e-6
    )
    x, y = shares(range(HELD_OUT))
    assert run.result["metrics"]["eval/loss"] == pytest.approx(np.mean((x @ values - y) ** 2), 1e-4)
    (file,) = run.dir.glob(f"evals/eval/{STEPS}-*/predictions.jsonl")
    rows = [json.loads(line) for line in file.read_text().splitlines()]
    assert [row["words.name"] for row in rows] == [f"satz {i} ü" for i in range(HELD_OUT)]
    np.testing.assert_allclose([row["prediction"] for row in rows], x @ values, atol=1e-6)


def case(backend, *values, marks=()):
    return pytest.param(backend, *values, marks=[needs_backend(backend), *marks])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "kind", "more"),
    [
        case("jax", "Padded", "cluster.processes=2 train.microbatches=2 data.workers=1"),
        case("torch", "Padded", "cluster.processes=2 train.microbatches=2"),
        case("jax", "Padded", "", marks=[exhaustive]),
        case("kauldron", "Padded", "cluster.processes=2", marks=[exhaustive]),
        case("jax", "Joined", "backend.steps_per_call=1", marks=[exhaustive]),
        *(
            case(backend, kind, "cluster.processes=3", marks=[exhaustive])
            for backend in ("jax", "torch")
            for kind in ("Joined", "Streamed")
        ),
    ],
)
def test_training_and_predictions_are_those_of_a_plain_loop(backend, kind, more, tmp_path):
    run, shapes = Run(tmp_path / "run", *job(backend, kind), *more.split()), tmp_path / "shapes"
    run.train(*[f"+task.shapes={shapes}"] * (kind != "Joined"))
    order = Shuffled(TRAIN, 0).indices(0, STEPS * SIZE)
    assert_as_by_hand(run, np.arange(STEPS * SIZE) if kind == "Streamed" else order)
    if kind != "Joined" and backend != "torch":  # a line each time the loss is traced
        traced = shapes.read_text().split()
        assert len(traced) == len(set(traced)) and set(traced) <= {"8", "16", "32"}


@pytest.mark.slow
@exhaustive
@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.parametrize("backend", [case("jax"), case("torch")])
def test_a_resume_in_training_and_in_evaluation_is_exact(backend, processes, tmp_path):
    settings = (*job(backend), f"cluster.processes={processes}", "train.microbatches=2")
    whole, run = Run(tmp_path / "whole", *settings), Run(tmp_path / "run", *settings)
    whole.train()
    run.train(code=75, fault=Fault("SIGTERM", "step", 7))
    run.train("data.workers=2", code=None, fault=Fault("SIGKILL", "evaluation", 3))
    assert "Continuing the evaluation" in run.train().output
    run.assert_equals(whole)
    found, expected = (next(r.dir.glob("evals/eval/*/predictions.jsonl")) for r in (run, whole))
    assert found.read_bytes() == expected.read_bytes()


@pytest.mark.slow
@exhaustive
@pytest.mark.parametrize("kind", ["Padded", "Joined"])
@needs_backend("torch")
def test_the_drill_allows_for_ranks_that_pad_differently(kind, tmp_path):
    verdicts = list(run_drill(job("torch", kind), trials=["processes", "rows"], folder=tmp_path))
    assert len(verdicts) >= 2 and {verdict.status for verdict in verdicts} == {"pass"}, verdicts
