import json
import sys

import numpy as np
import pytest

from tests.harness import PLAIN, Run, backends, python, tiny
from trainkeel import UsageError
from trainkeel.data.readers import arrays as module
from trainkeel.data.readers.arrays import arrays
from trainkeel.data.reading import read

X = np.random.default_rng(0).normal(size=(60, 4))
Y = np.arange(60) % 3
GOOD = {"train_inputs": X, "train_labels": Y, "eval_inputs": X[:20], "eval_labels": Y[:20]}


def saved(folder, kind="npz", **changes):
    named = {name: array for name, array in (GOOD | changes).items() if array is not None}
    folder.mkdir(exist_ok=True)
    if kind == "npz":
        np.savez(folder / "data.npz", **named)
        return str(folder / "data.npz")
    for name, array in named.items():
        np.save(folder / name, array)
    return str(folder)


@pytest.mark.parametrize("kind", ["npz", "folder"])
@pytest.mark.parametrize(
    "changes",
    [
        {"notes": np.array([{}])},
        {"train_labels": Y[:, None].astype(np.float32)},
        {"train_labels": np.eye(3)[Y], "eval_labels": np.eye(3, dtype=bool)[Y[:20]]},
        dict.fromkeys(GOOD) | {"X_train": X, "y_train": Y, "x_test": X[:20], "y_test": Y[:20]},
        {"train_inputs": np.asfortranarray(X.astype(">f8"))},
        {"train_labels": np.array([*"abc"])[Y], "eval_labels": np.array([b"a", b"b"])[Y[:20] % 2]},
    ],
)
def test_arrays_as_people_save_them(kind, changes, tmp_path):
    data = arrays(saved(tmp_path, kind, **changes))
    batch = read(data.train, [5, 0, 58])
    assert (data.num_classes, len(data.eval), batch["inputs"].dtype) == (3, 20, np.float32)
    assert (batch["inputs"] == X[[5, 0, 58]].astype(np.float32)).all()
    assert batch["label"].tolist() == [2, 0, 1]


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (self.path, "w")


@pytest.mark.parametrize("kind", ["npz", "folder"])
def test_objects_are_never_unpickled(kind, tmp_path):
    path = saved(tmp_path, kind, eval_labels=np.array([Trap(str(tmp_path / "ran"))] * 20))
    with pytest.raises(UsageError, match="eval_labels holds Python objects"):
        arrays(path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"eval_labels": None}, "has no eval_labels"),
        ({"train_inputs": None, "train_labels": None}, "has no train_inputs"),
        ({"eval_labels": Y[:19]}, "one row an example"),
        ({"eval_labels": Y[:20] + 1}, r"eval_labels\[2\] is 3"),
        ({"train_labels": Y - 1}, r"train_labels\[0\] is -1"),
        ({"train_labels": Y * 10**9}, "Number the classes from 0"),
        ({"train_labels": np.array([*"abc"])[Y], "eval_labels": np.array(["d"] * 20)}, "'d'"),
        ({"eval_inputs": X[:20, :3]}, "Save them alike"),
        ({"eval_inputs": np.ones((20, 4), np.uint8)}, "Save them alike"),
        ({"train_inputs": X.astype(str)}, "must hold numbers"),
        ({"train_labels": np.eye(3)[Y], "eval_labels": np.ones((20, 3))}, r"\[0\] isn't one-hot"),
    ],
)
def test_bad_arrays_are_named(changes, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        arrays(saved(tmp_path, **changes))


def test_labels_from_one_and_labels_as_bytes(tmp_path, caplog):
    assert arrays(saved(tmp_path, train_labels=Y + 1)).num_classes == 4
    assert "no example of 1 of its 4 classes, such as 0" in caplog.text
    words = np.array(["thé".encode(), "café".encode()])[Y % 2]
    data = arrays(saved(tmp_path, train_labels=words, eval_labels=words[:20]))
    assert (data.class_names, data.train[0]["label"]) == (["café", "thé"], 1)
    assert data.eval.origin(3).endswith("data.npz: eval_inputs[3]")


def test_one_hot_labels_stay_for_a_run_that_gives_the_number_of_classes(tmp_path):
    path = saved(tmp_path, train_labels=np.eye(3)[Y], eval_labels=np.eye(3)[Y[:20]])
    assert arrays(path, num_classes=3).train[1]["label"].tolist() == [0, 1, 0]


def test_a_nan_is_named_even_after_the_clean_file_was_seen(tmp_path, caplog):
    arrays(saved(tmp_path), refuse_nan=True)
    path = saved(tmp_path, eval_inputs=np.where(X[7, 2] == X, np.nan, X)[:20])
    arrays(path)
    assert "eval_inputs[7, 2], in row 7, is nan" in caplog.text
    with pytest.raises(UsageError, match=r"eval_inputs\[7, 2\], in row 7, is nan"):
        arrays(path, refuse_nan=True)


def test_inputs_with_no_labels(tmp_path):
    np.save(tmp_path / "a.npy", X)
    np.savez(tmp_path / "b.npz", X)
    np.savez(tmp_path / "c.npz", ids=Y, inputs=X)
    for name in ("a.npy", "b.npz", "c.npz"):
        source = arrays("gone", predict_path=str(tmp_path / name)).eval
        assert source.arrays.keys() == {"inputs"} and (source.arrays["inputs"] == X).all()
    with pytest.raises(UsageError, match="Name one of them inputs"):
        arrays("gone", predict_path=saved(tmp_path))


def test_whole_labels_of_several_axes_are_checked(tmp_path):
    maps = {"train_labels": np.stack([Y * 0, Y], 1), "eval_labels": np.full((20, 2), 2.5)}
    arrays(path := saved(tmp_path, **maps), num_classes=3)
    with pytest.raises(UsageError, match=r"train_labels\[2, 1\] is 2"):
        arrays(path, num_classes=2)


@pytest.mark.parametrize(("kind", "name"), [("npz", "data.npz"), ("folder", "eval_inputs.npy")])
def test_a_file_cut_short_is_named(kind, name, tmp_path):
    path = saved(tmp_path, kind)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:300])
    with pytest.raises(UsageError, match=name):
        arrays(path)


def test_an_npz_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "MOST_NPZ_BYTES", 1000)
    with pytest.raises(UsageError, match="Unzip it"):
        arrays(saved(tmp_path))


MEASURE = """
import sys
from trainkeel.data.batches import Layout, eval_batches, train_batches
from trainkeel.data.readers.arrays import arrays
data, peak = arrays(sys.argv[1]), 0
train = train_batches(data.train, Layout(512), range(len(data.train) // 512), 0, 0, 3)
for batches in (train, eval_batches(data.train, Layout(512))):
    for _ in batches:
        peak = max(peak, int(open("/proc/self/status").read().split("RssAnon:")[1].split()[0]))
print(peak)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_private_memory_stays_flat_as_the_data_grows_tenfold(tmp_path):
    def kilobytes(rows):
        folder = saved(tmp_path / str(rows), "folder", eval_inputs=None, eval_labels=None)
        np.lib.format.open_memmap(f"{folder}/train_inputs.npy", "w+", np.float32, (rows, 128))
        np.save(f"{folder}/train_labels.npy", np.arange(rows) % 3)
        return int(python("-c", MEASURE, folder).output)

    assert kilobytes(400_000) - kilobytes(40_000) < 8_000  # the data grows by 187,000


@pytest.mark.slow
def test_a_run_has_further_eval_sets_and_lends_its_classes_to_other_data(tmp_path):
    words = np.array([*"abc"])[Y]
    named = {"train_labels": words, "eval_labels": words[:20]}
    only_c = {"only_c_inputs": X[Y == 2], "only_c_labels": words[Y == 2]}
    path = saved(tmp_path / "data", **named, **only_c)
    run = Run(tmp_path / "run", *PLAIN, "data=arrays", f"data.path={path}")
    run.train()
    assert json.loads((run.dir / "data.json").read_text())["derived"]["class_names"] == [*"abc"]
    np.savez(tmp_path / "other.npz", eval_inputs=X[Y == 2], eval_labels=words[Y == 2])
    other = run.evaluated(f"data.path={tmp_path}/other.npz")["metrics"]
    assert other["eval/loss"] == run.result["metrics"]["eval/only_c/loss"]
    np.savez(tmp_path / "other.npz", eval_inputs=np.ones((60, 4), np.uint8), eval_labels=words)
    assert "Only uint8" in run.eval(f"data.path={tmp_path}/other.npz", code=2).output
    saved(tmp_path / "data", **named, **only_c, train_inputs=X + 1)
    assert "data.contents" in run.train(code=2).output


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("backend", backends())
def test_a_label_outside_the_classes_is_refused_on_every_backend(backend, tmp_path):
    run = Run(tmp_path / "run", *tiny(backend), "data=arrays", f"data.path={saved(tmp_path)}")
    assert "is 2, but 2 classes" in run.train("data.num_classes=2", code=2).output
