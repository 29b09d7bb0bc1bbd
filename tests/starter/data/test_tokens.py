"""`data=tokens`, on shards written as nanoGPT, llm.c and NumPy write them."""

import pickle

import numpy as np
import pytest

from starter.data.tokens import tokens
from trainkeel import UsageError


def drawn(count=3000, vocabulary=50257, seed=0):
    return np.random.default_rng(seed).zipf(1.2, count) % vocabulary


def llm_c(path, values, magic=20240520, version=1, dtype="<u2"):
    header = np.zeros(256, "<i4")
    header[:3] = magic, version, len(values)
    path.write_bytes(header.tobytes() + values.astype(dtype).tobytes())


def targets(source):
    batch = source.__getitems__(range(len(source)))
    both = batch["weights"][:, 1:] > 0
    np.testing.assert_array_equal(batch["inputs"][:, 1:][both], batch["targets"][:, :-1][both])
    return batch["targets"][batch["weights"] > 0].tolist()


FORMS = {
    "nanoGPT": (50257, lambda path, x: x.astype("u2").tofile(path), {}),
    "characters": (65, lambda path, x: x.astype("u2").tofile(path), {}),
    "four letters": (4, lambda path, x: x.astype("u2").tofile(path), {"dtype": "uint16"}),
    "bytes": (256, lambda path, x: x.astype("u1").tofile(path), {"dtype": "uint8"}),
    "wide": (128256, lambda path, x: x.astype("u4").tofile(path), {"dtype": "uint32"}),
    "llm.c": (50257, llm_c, {}),
    "llm.c's Llama": (128256, lambda path, x: llm_c(path, x, 20240801, 7, "<u4"), {}),
    "npy": (128256, lambda path, x: np.lib.format.write_array(path.open("wb", 0), x), {}),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_token_but_a_shards_first_is_a_target_once(form, tmp_path):
    vocabulary, write, keys = FORMS[form]
    names = ["web_train_0", "web_train_1", "web_val_0", "web_test"]
    parts = [drawn(3000 + n, vocabulary, n) for n in range(4)]
    for name, part in zip(names, parts, strict=True):
        write(tmp_path / f"{name}.bin", part)
    data = tokens(str(tmp_path), seq_len=7, **keys)
    assert targets(data.train) == [*parts[0][1:], *parts[1][1:]]
    assert (targets(data.eval), targets(data.evals["test"])) == ([*parts[2][1:]], [*parts[3][1:]])
    assert data.num_classes == (vocabulary if "llm.c" in form else max(map(max, parts)) + 1)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("count", [40, 41, 5000])
@pytest.mark.parametrize(
    ("dtype", "vocabulary"),
    [("u1", 65), ("u1", 256), ("u4", 65), ("u4", 50257), ("i4", 262144), ("i8", 50257)],
)
def test_another_width_is_never_taken_for_uint16(dtype, vocabulary, count, seed, tmp_path):
    drawn(count, vocabulary, seed).astype(dtype).tofile(tmp_path / "a.bin")
    for size in (None, vocabulary):
        with pytest.raises(UsageError, match=r"Set data\.dtype"):
            tokens(str(tmp_path), vocab_size=size)


def test_with_no_shard_for_evaluation_the_end_is_held_out(tmp_path):
    values = drawn(1000)
    np.save(tmp_path / "a[1].npy", values[:900]), np.save(tmp_path / "b.npy", values[900:])
    data = tokens([str(tmp_path / "a[1].npy"), str(tmp_path / "b*")], eval_fraction=0.2)
    assert targets(data.train) == [*values[1:800]]
    assert targets(data.eval) == [*values[801:900], *values[901:]]
    data = tokens(str(tmp_path), eval_path=str(tmp_path / "b.npy"))
    assert (targets(data.train), targets(data.eval)) == ([*values[1:900]], [*values[901:]])


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_the_vocabulary_comes_from_meta_pkl_without_running_it(protocol, tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    drawn(vocabulary=60).astype("u2").tofile(tmp_path / "train.bin")
    (tmp_path / "meta.pkl").write_bytes(pickle.dumps({"vocab_size": 65, "x": Trap()}, protocol))
    assert tokens(str(tmp_path)).num_classes == 65 and not (tmp_path / "ran").exists()


def test_a_changed_token_changes_the_fingerprint(tmp_path):
    values, found = drawn(), set()
    for token in (1, 2):
        values[1234] = token
        np.save(tmp_path / f"{token}.npy", values)
        found.add(tokens(str(tmp_path / f"{token}.npy")).train.fingerprint())
    assert len(found) == 2


def cut_short(path):
    llm_c(path, drawn())
    path.write_bytes(path.read_bytes()[:-10])


@pytest.mark.parametrize(
    ("write", "keys", "message"),
    [
        (cut_short, {}, "header says 3,000"),
        (lambda path: llm_c(path, drawn(), 20240522), {}, "isn't one of its token formats"),
        (lambda path: llm_c(path, drawn()), {"dtype": "uint32"}, "holds uint16"),
        (lambda path: llm_c(path, drawn()), {"vocab_size": 100}, "outside a vocabulary of 100"),
        (lambda path: drawn().astype("u4").tofile(path), {"dtype": "uint16"}, "every second"),
        (lambda path: np.save(path.open("wb", 0), np.zeros((2, 3))), {}, "flat array"),
        (lambda path: path.touch(), {}, "fewer than two"),
        (lambda path: None, {}, "no .bin or .npy file"),
    ],
)
def test_refusals(write, keys, message, tmp_path):
    write(tmp_path / "a.bin")
    with pytest.raises(UsageError, match=message):
        tokens(str(tmp_path), **keys)


def test_the_test_set_stays_beside_a_chosen_eval_set(tmp_path):
    for name, size in {"trainset": 500, "valset": 300, "testset": 200, "other": 100}.items():
        np.save(tmp_path / f"{name}.npy", drawn(size))
    data = tokens(str(tmp_path), eval_path=str(tmp_path / "other.npy"))
    assert [len(targets(s)) for s in (data.train, data.eval, data.evals["test"])] == [499, 99, 199]
