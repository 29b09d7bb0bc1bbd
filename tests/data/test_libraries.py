"""torch's, Grain's and Hugging Face's data sets, against a list of the same examples."""

from contextlib import ExitStack

import numpy as np
import pytest

from tests.data import sources
from tests.harness import PLAIN, Run, needs
from trainkeel import UsageError
from trainkeel.base.errors import RunError
from trainkeel.base.faults import Fault
from trainkeel.cluster import Peers
from trainkeel.data import Data
from trainkeel.data.batches import Layout
from trainkeel.data.feed import EvalFeed, TrainFeed
from trainkeel.data.inspection import adapt
from trainkeel.data.opening import open_data, open_source
from trainkeel.data.reading import read

LIBRARY = {"torch": "torch", "grain": "grain", "hugging": "datasets"}


def case(kind, like):
    return pytest.param(kind, like, marks=needs(LIBRARY[kind.split("_")[0]]))


def opened(kind):
    node = {"_target_": "tests.data.sources.pair", "kind": kind, "train": 70, "held_out": 21}
    return open_data(node, None, Peers(), ExitStack())


def plain(items):
    return [{key: array.tolist() for key, array in batch.items()} for batch, *_ in items]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "like"),
    [
        *(case(k, "indexed") for k in ("torch_dataset", "grain_source", "grain_dataset")),
        *(case(k, "Counting") for k in ("torch_stream", "grain_stream", "grain_iterator")),
        case("hugging_face", "indexed"),
        case("hugging_face_stream", "Counting"),
    ],
)
def test_batches_are_the_same_from_the_start_and_from_any_position(kind, like):
    def train(data, saved, steps):
        return TrainFeed(data, Layout(8), 0, Peers(), saved).items(steps)

    data, oracle = opened(kind), opened(like)
    items = list(train(data, 0, range(1, 12)))
    assert plain(items) == plain(train(oracle, 0, range(1, 12))) and len(items) >= 9
    for step in (1, 3, 8):
        feed = TrainFeed(data, Layout(8), 0, Peers(), 0)
        feed.position = items[step - 1].position
        resumed = train(opened(kind), feed.position_to_save(), range(step + 1, 12))
        assert plain(resumed) == plain(items[step:])
    once = plain(EvalFeed(oracle.eval, Layout(8), None, 3).items())
    for _ in range(2):
        assert plain(EvalFeed(data.eval, Layout(8), None, 3).items()) == once


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "like"),
    [
        *(case(k, "indexed") for k in ("hugging_face", "torch_dataset", "grain_dataset")),
        *(case(k, "Counting") for k in ("grain_stream", "hugging_face_stream")),
    ],
)
@pytest.mark.exhaustive
def test_train_py_resumes_them_exactly(kind, like, shared_run, tmp_path):
    run = Run(tmp_path / "run", *PLAIN, *sources.custom(kind, 1100, 50))
    run.train(fault=Fault("SIGTERM", "step", 13), code=75)
    assert "Resuming from step" in run.train(f"data.workers={int(like == 'indexed')}").output
    run.assert_equals(shared_run(*PLAIN, *sources.custom(like, 1100, 50)))


@pytest.mark.slow
@needs("datasets", "PIL")
def test_hugging_face_columns_are_renamed_only_where_there_is_no_doubt():
    import datasets
    from PIL import Image

    pixels = np.random.default_rng(0).integers(256, size=(3, 5, 4, 3), dtype=np.uint8)
    columns = {"file": [*"xyz"], "image": [*map(Image.fromarray, pixels)], "labels": [1, 0, 1]}
    beans = datasets.Dataset.from_dict(columns)
    beans = beans.cast_column("labels", datasets.ClassLabel(names=["rust", "well"]))
    data = adapt(Data(beans, None))
    batch = read(data.train, [2, 1])
    assert (data.num_classes, data.class_names) == (2, ["rust", "well"])
    assert batch["inputs"].dtype == np.uint8 and (batch["inputs"] == pixels[[2, 1]]).all()
    assert set(batch) == {"inputs", "label"} and batch["label"].tolist() == [1, 0]

    two = adapt(Data(beans.add_column("age", [1, 2, 3]), None)).train
    assert set(read(two, [0])) == {"image", "age", "label"}
    with pytest.raises(RunError, match="'file' isn't numeric"):
        read(adapt(Data(beans.remove_columns("image"), None)).train, [0])
    glue = beans.remove_columns("image").add_column("idx", [0, 1, 2])
    with pytest.raises(UsageError, match="only the number 'idx'"):
        adapt(Data(glue, None))


@pytest.mark.slow
@needs("datasets")
def test_an_evaluation_tells_hugging_face_sets_of_one_length_apart():
    def identity(rows):
        return EvalFeed(sources.hugging_face(6).select(rows), Layout(2), None, 3).identity()

    assert identity([0, 2]) == identity([0, 2]) != identity([0, 3])


@pytest.mark.slow
@needs("grain")
def test_grain_sets_with_no_end_or_with_holes_are_refused():
    with pytest.raises(UsageError, match="Leave repeat"):
        open_source(sources.grain_dataset(5).repeat(), "eval", Peers())
    with pytest.raises(RunError, match=r"example 1: .*to_iter_dataset"):
        read(sources.grain_dataset(5).filter(lambda row: row["label"] != 1), [0, 1])
