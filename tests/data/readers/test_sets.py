"""For every reader: what is held out is never trained on, and no example is lost."""

import json
import shutil
from contextlib import ExitStack

import numpy as np
import pytest

from tests.harness import PLAIN, Run, needs
from trainkeel import UsageError
from trainkeel.cluster import Peers
from trainkeel.data import Data
from trainkeel.data.opening import open_data
from trainkeel.data.readers import sets
from trainkeel.data.readers.text import text
from trainkeel.run import migrate

# Each example is a number from 33 to 126. A reader has a function that writes some under a name,
# one that builds the data, and one that gives the numbers in an example.


def tokens_in(example):
    return {example["inputs"][0], *example["targets"][example["weights"] > 0]} - {ord("\n")}


def write_text(path, numbers):
    path.with_name(f"{path.name}.txt").write_bytes(bytes(numbers))


def write_tokens(path, numbers):
    np.save(f"{path}.npy", np.array(numbers))


def write_chat(path, numbers):
    lines = (json.dumps({"text": f"{n}" + "." * (n - 30)}) + "\n" for n in numbers)
    path.with_name(f"{path.name}.jsonl").write_text("".join(lines))


def write_table(path, numbers):
    rows = "".join(f"{n}.5,{'ab'[n % 2]}\n" for n in numbers)
    path.with_name(f"{path.name}.csv").write_text(f"text,label\n{rows}")


def write_images(path, numbers):
    from PIL import Image

    shutil.rmtree(path, ignore_errors=True)
    for place, n in enumerate(numbers):
        (path / "ab"[n % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("L", (1, 1), n).save(path / "ab"[n % 2] / f"{place}.png")


def reader(name, tokenizer):
    if name == "text":
        return write_text, lambda **k: text(seq_len=4, **k), tokens_in
    if name == "tokens":
        from starter.data.tokens import tokens

        return write_tokens, lambda **k: tokens(seq_len=4, vocab_size=128, **k), tokens_in
    if name == "table":
        from trainkeel.data.readers.table import table

        return write_table, lambda **k: table(normalize=False, **k), lambda e: {int(e["inputs"][0])}
    if name == "images":
        from trainkeel.data.readers.image_folder import image_folder

        return write_images, lambda **k: image_folder(size=1, **k), lambda e: {e["inputs"].max()}
    from starter.data.chat import chat
    from starter.data.labelled_text import labelled_text
    from tests.samples.chat import write_tokenizer

    write_tokenizer(tokenizer)
    config = json.loads((file := tokenizer / "tokenizer_config.json").read_text())
    file.write_text(json.dumps(config | {"pad_token": "<|end|>"}))
    keys = {"tokenizer": str(tokenizer)}
    if name == "chat":
        return write_chat, lambda **k: chat(**keys, **k), lambda e: {number_by_length(e)}
    return write_table, lambda **k: labelled_text(**keys, **k), lambda e: {int(e["text"][:-2])}


def number_by_length(example):
    return next(n for n in range(33, 127) if len(str(n)) + n - 30 == len(example["inputs"]))


def numbers_by_set(data, numbers_in):
    found = {
        name: {int(n) for i in range(len(source)) for n in numbers_in(source[i])}
        for name, source in data.sets.items()
    }
    assert sum(map(len, found.values())) == len(set().union(*found.values())), "sets overlap"
    return found


READERS = [
    "text",
    "tokens",
    pytest.param("table", marks=needs("pyarrow")),
    pytest.param("images", marks=needs("PIL")),
    pytest.param("chat", marks=needs("transformers")),
    pytest.param("labelled text", marks=needs("transformers", "pyarrow")),
]
FORMS = ["{}", "wiki.{}", "training_data_{}", "{}_01", "my{}Set", "all/{}", "test_{}"]
WORDS = [("train", "val"), ("Training", "Validation", "Test"), ("train", "dev", "test")]
WORDS += [("train", "test"), ("reviews", "test"), ("reviews", "val", "test")]


@pytest.mark.parametrize("name", READERS)
def test_drawn_folders_and_splits(name, tmp_path):
    write, build, numbers_in = reader(name, tmp_path / "tokenizer")
    for seed in range(4):
        rng = np.random.default_rng([seed, len(name)])
        numbers = rng.permutation(np.arange(33, 127)).tolist()
        form, words = rng.choice(FORMS), WORDS[rng.integers(len(WORDS))]
        if words[0] == "reviews":
            form = rng.choice(["{}", "all/{}"])
        parts = [numbers[:50], numbers[50:70], numbers[70:]][: len(words)]
        for word, part in zip(words, parts, strict=True):
            path = tmp_path / f"named{seed}" / form.format(word.title() if "S" in form else word)
            path.parent.mkdir(parents=True, exist_ok=True)
            write(path, part)
        found = numbers_by_set(build(path=str(tmp_path / f"named{seed}")), numbers_in)
        assert found["eval"] == {*parts[1]}, (form, words)
        if name == "labelled text" and len(parts) == 2:  # it takes a test set from the rest
            found["train"] |= found.pop("test", set())
        assert found["train"] == {*parts[0]} and found.get("test", set()) == set().union(*parts[2:])

        # With no set by name, part is held out. It stays the same when examples are added.
        (folder := tmp_path / f"whole{seed}").mkdir()
        keys = {"path": str(folder), "eval_fraction": rng.uniform(0.1, 0.4)}
        old, new = numbers[: (count := rng.integers(40, 80))], numbers[count:]
        write(folder / "corpus", old)
        first = build(**keys)
        before = numbers_by_set(first, numbers_in)
        assert set().union(*before.values()) == {*old}
        assert abs(len(before["eval"]) - keys["eval_fraction"] * count) <= 1
        grown = [old + new, new + old, rng.permutation(numbers).tolist()]
        write(folder / "corpus", grown[seed % (2 if name in ("text", "tokens") else 3)])
        stored = json.loads(json.dumps(first.derived))
        after = numbers_by_set(build(**keys, previous=stored), numbers_in)
        assert after == before | {"train": before["train"] | {*new}}

    with pytest.raises(UsageError, match="may have trained on"):
        build(**keys | {"eval_fraction": 0.6}, previous=stored)
    write(folder / "corpus", sorted(before["train"]))
    with pytest.raises(UsageError, match="may have trained on"):
        build(**keys, previous=stored)


@pytest.mark.parametrize("name", READERS[:4])
def test_no_file_is_both_trained_on_and_held_out(name, tmp_path):
    write, build, numbers_in = reader(name, None)
    for folder in "ab":
        (tmp_path / folder).mkdir()
        write(tmp_path / folder / "corpus", range(40, 80))
    (tmp_path / "link").symlink_to(tmp_path / "a")
    a, b, link = (str(tmp_path / folder) for folder in ("a", "b", "link"))
    BUILDERS[name] = build

    def node(path, weight=None, **keys):
        own = {"_target_": f"{__name__}.built", "name": name, "keys": keys | {"path": path}}
        return own if weight is None else own | {"weight": weight}

    def opened(node, derived=None, **offered):
        return open_data(node, derived, Peers(), ExitStack(), **offered)

    def mixed(previous=None, **sources):
        mixture = {"_target_": "starter.data.mixture.mixture", "_recursive_": False}
        return opened(mixture | {"sources": sources}, previous=previous)

    with pytest.raises(UsageError, match=r"data\.path and data\.eval_path both have"):
        opened(same := node(a, eval_path=link))
    asked_for = {"_target_": "trainkeel.data.readers.text.text", "path": __file__}
    assert opened(asked_for | {"eval_path": __file__}).eval
    assert opened(same, {}).eval  # as eval.py opens it
    assert opened(same, previous={"released": True}).eval  # a released run
    for held in (node(b, 1, eval_path=link), node(link, 0, eval_fraction=0.5)):
        with pytest.raises(UsageError, match=r"sources\.x would train on .*sources\.y holds out"):
            mixed(x=node(a, 1), y=held)
    assert mixed(x=node(a, 1), y=node(a, 2), z=node(b, 0, eval_path=b)).evals.keys() == {*"xyz"}

    # A source keeps its split though it is left out for a while, grows and gets another name.
    first = mixed(x=node(a, 1), y=node(b, 1))
    write(tmp_path / "b" / "corpus", range(40, 120))
    last = mixed(mixed(first.derived, x=node(a, 1)).derived, x=node(a, 1), z=node(b, 1))
    held = (Data(None, source) for source in (first.evals["y"], last.evals["z"]))
    assert numbers_by_set(next(held), numbers_in) == numbers_by_set(next(held), numbers_in)


@pytest.mark.parametrize("name", READERS)
def test_what_was_trained_on_cannot_move_to_a_named_set(name, tmp_path):
    write, build, _ = reader(name, tmp_path / "tokenizer")
    (folder := tmp_path / "sets").mkdir()

    def split(train, val, previous=None):
        write(folder / "train", train), write(folder / "val", val)
        return build(path=str(folder), previous=previous).derived

    stored = split(range(40, 80), range(80, 90))
    with pytest.raises(UsageError, match="that this run has trained on"):
        split(range(90, 120), range(40, 80), stored)
    stored = split(range(40, 80), range(80, 100), stored)
    if name in ("table", "images", "labelled text"):  # the others know only whole files
        with pytest.raises(UsageError, match="examples that this run has trained on"):
            split(range(50, 80), range(40, 50), stored)


def test_a_file_is_read_once_and_is_in_one_set(tmp_path):
    found = named(tmp_path, "train/train.csv train/val.csv test/a.csv")
    assert found == {"train": "train/train.csv", "eval": "train/val.csv", "test": "test/a.csv"}
    assert named(tmp_path, "", "test") == {"train": "train/train.csv", "eval": "test/a.csv"}
    twice = [str(tmp_path / "test"), str(file := tmp_path / "test" / "a.csv")]
    assert sets.file_sets(twice, None, {}) == {"train": [file]}
    with pytest.raises(UsageError, match="packed and unpacked"):
        named(tmp_path, "train/train.csv.gz")


@needs("transformers", "pyarrow")
def test_the_final_set_of_labelled_text_is_not_its_eval_set(tmp_path):
    write, build, numbers_in = reader("labelled text", tmp_path / "tokenizer")
    (folder := tmp_path / "sets").mkdir()
    write(folder / "train", range(40, 80)), write(folder / "test", range(80, 90))
    keys = {"path": str(folder), "test_path": str(folder / "test.csv")}
    found = numbers_by_set(build(**keys), numbers_in)
    assert found["test"] == {*range(80, 90)} and len(found["eval"]) == 4
    with pytest.raises(UsageError, match="Leave one of them out"):
        build(**keys, eval_path=keys["test_path"])


BUILDERS = {}


def built(name, keys, previous=None):
    return BUILDERS[name](**keys, previous=previous)


def test_of_equal_examples_the_same_ones_stay_held_out():
    labels, learnt = np.arange(60) % 2, {}
    keys = sets.example_keys(np.arange(60) % 6)
    held = sets.hold_out(labels[:40], keys[:40], range(40), learnt, 0.25)
    assert sets.hold_out(labels, keys, range(60), learnt, 0.25).tolist() == [*held, *[False] * 20]
    keys, learnt = sets.example_keys(np.arange(40)), {}
    held = sets.hold_out(labels[:40], keys, range(40), learnt, 0.25)
    with pytest.raises(UsageError, match="only examples that this run holds out"):
        sets.hold_out(labels[:40][held], keys[held], range(10), learnt, 0.25)


def named(folder, files, eval_path=None, **options):
    for name in files.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    found = sets.file_sets(str(folder), eval_path and str(folder / eval_path), {}, **options)
    return {k: " ".join(str(f.relative_to(folder)) for f in some) for k, some in found.items()}


@pytest.mark.parametrize(
    ("train", "held"),
    [
        ("de/train.txt en/train.txt", "de/val.txt en/val.txt"),
        ("a.txt b.txt c.txt", "a_test.txt"),
        ("reviews.txt", "held-out.txt"),
        ("a.py b.py c.py test_it.py train.py", ""),
        ("dev_log_1.txt dev_log_2.txt", ""),
        ("contest.txt interval.txt", ""),
    ],
)
def test_sets_among_documents(train, held, tmp_path):
    found = named(tmp_path, f"{train} {held}", free_names=True)
    assert found == {"train": train} | ({"eval": held} if held else {})


@pytest.mark.parametrize(
    ("train", "held"),
    [("train_val.txt", "test.txt"), ("a.txt", "test_questions.txt"), ("a b c", "imdb_test.txt")],
)
def test_an_ambiguous_folder_is_refused_until_eval_path_settles_it(train, held, tmp_path):
    with pytest.raises(UsageError, match=r"may be for training.*data\.eval_path"):
        named(tmp_path, f"{train} {held}", free_names=True)
    assert named(tmp_path, "", held, free_names=True) == {"train": train, "eval": held}


def test_a_test_file_with_no_labels_is_left_out_and_named(tmp_path, caplog):
    files = "train.csv test.csv sample_submission.csv"
    found = named(tmp_path, files, labelled=lambda file: file.stem != "test")
    assert found == {"train": "train.csv"}
    assert "test.csv has no labels" in caplog.text and "sample_submission.csv" in caplog.text


@pytest.mark.slow
@needs("PIL")
def test_a_run_that_continues_on_more_examples_keeps_its_eval_set(tmp_path):
    job = (*PLAIN, "data=image_folder", f"data.path={tmp_path / 'pets'}", "data.size=1")
    run, records = Run(tmp_path / "run", *job, "optimizer.lr=1e-8", "schedule=constant"), []
    for count in (20, 30):
        write_images(tmp_path / "pets", range(40, 40 + count))
        run.train(f"train.steps={count}", "run.allow_changes=[data.contents]")
        records.append(json.loads((run.dir / "data.json").read_text())["derived"]["split"])
    assert records[1]["held_out"] == records[0]["held_out"] and records[1]["train"] == 26


@pytest.mark.parametrize(("classes", "by_name"), [(["cat", "train"], True), (["a", "test"], False)])
def test_a_released_run_keeps_a_class_that_is_named_as_a_set(classes, by_name):
    saved = {"data": {"_target_": "trainkeel.data.readers.image_folder.image_folder"}}
    record = {"derived": {"class_names": classes, "split": {"eval": 2}}}
    assert migrate.data_record(saved, record)["derived"]["by_name"] == by_name


def test_a_released_run_goes_on_reading_as_it_did(tmp_path):
    """It trained on test.txt too, and took Russian for Windows-1252."""
    (tmp_path / "a.txt").write_bytes(russian := "Счастливые семьи\n".encode("cp1251"))
    (tmp_path / "test.txt").write_text("held")
    node = {"_target_": "trainkeel.data.readers.text.text", "path": str(tmp_path)}
    record = {"derived": {"tokenizer": "bytes"}, "files": {"a.txt": "1", "test.txt": "2"}}
    for _ in range(2):  # the second time from what this release has stored
        stored = migrate.data_record({"data": node}, record)["derived"]
        data = text(str(tmp_path), eval_fraction=0, previous=stored)
        expected = (russian.decode("cp1252") + "held").encode()
        assert bytes(data.train[0]["inputs"][: len(expected)].tolist()) == expected
        record["derived"] = data.derived
