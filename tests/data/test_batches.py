import numpy as np
import pytest

from trainkeel.base.errors import RunError, UsageError
from trainkeel.cluster import Peers
from trainkeel.data import ArraySource, Data, fingerprint_files
from trainkeel.data import cache as fingerprinting
from trainkeel.data.batches import Layout, Shuffled, eval_batches, train_batches
from trainkeel.data.feed import EvalFeed, ResidentFeed, TrainFeed, count_steps
from trainkeel.data.inspection import data_record, inspect_data, probed
from trainkeel.data.opening import FirstExamples


def real_rows(ranks_items):
    """Each global batch, put together from the ranks' parts."""
    return [
        [x for batch, *_ in parts for x in batch["inputs"][batch["mask"] > 0].tolist()]
        for parts in zip(*ranks_items, strict=True)
    ]


@pytest.mark.parametrize("collates", [False, True])
@pytest.mark.parametrize("global_batches", [False, True])
def test_an_item_has_the_index_of_each_row(collates, global_batches):
    source = ArraySource({"inputs": np.arange(23)})
    if collates:
        source.collate = lambda rows: {"inputs": np.array([row["inputs"] for row in rows])}
    source = probed(source, global_batches)
    for layout in (Layout(7, rank, 3, 2) for rank in range(3)):
        for item in (*train_batches(source, layout, range(4), 0, 0), *eval_batches(source, layout)):
            np.testing.assert_array_equal(item.index, item.batch["inputs"], strict=True)


@pytest.mark.parametrize("length", [1, 2, 17, 1024, 20_000])
def test_every_epoch_is_a_permutation_of_its_own(length):
    epochs = Shuffled(length, 3).indices(0, 2 * length).reshape(2, length)
    assert (np.sort(epochs) == np.arange(length)).all()
    if length > 2:
        assert (epochs[0] != epochs[1]).any()
        assert (epochs[0] != Shuffled(length, 4).indices(0, length)).any()


def test_batches_depend_on_neither_the_ranks_nor_where_reading_began():
    rng = np.random.default_rng(0)
    for _ in range(30):
        length, size, ranks, multiple = rng.integers(1, [60, 20, 6, 4]).tolist()
        source = ArraySource({"inputs": np.arange(length)})
        layouts = [Layout(size, rank, ranks, multiple) for rank in range(ranks)]
        whole = real_rows([train_batches(source, Layout(size), range(1, 9), 0, 7)])
        later = real_rows(train_batches(source, own, range(4, 9), 3 * size, 7) for own in layouts)
        assert later == whole[3:] and {len(batch) for batch in whole} == {size}
        evaluated = real_rows(eval_batches(source, own) for own in layouts)
        assert [x for batch in evaluated for x in batch] == list(range(length))


def feed_of(source, layout, saved=0, epochs=None, kind=TrainFeed):
    return kind(Data(source, None), layout, 7, Peers(), saved, epochs)


def test_epochs_are_those_of_a_plain_loop_even_after_a_change_of_batch_size():
    rng = np.random.default_rng(0)
    for _ in range(60):
        length, before, after, ranks, halves = rng.integers(1, [40, 20, 20, 4, 8]).tolist()
        source, epochs = ArraySource({"inputs": np.arange(length)}), halves / 2
        order = Shuffled(length, 7).indices(0, -(-halves * length // 2)).tolist()
        passes = [order[i : i + length] for i in range(0, len(order), length)]
        plain = [one[i : i + before] for one in passes for i in range(0, len(one), before)]
        assert count_steps(source, epochs, before, 0, 0) == len(plain)
        feed = feed_of(source, Layout(before), 0, epochs)
        items = list(feed.items(range(len(plain))))
        assert real_rows([items]) == plain and feed.look_at(1, len(plain) - 1)[1] == plain[-1]

        made = int(rng.integers(len(plain))) + 1
        feed.position = items[made - 1].position
        saved = feed.position_to_save()
        assert count_steps(source, epochs, before, made, saved) == len(plain)
        steps = range(made, count_steps(source, epochs, after, made, saved))
        feeds = [feed_of(source, Layout(after, r, ranks), saved, epochs) for r in range(ranks)]
        later = real_rows(own.items(steps) for own in feeds)
        assert [x for batch in plain[:made] + later for x in batch] == order
        assert all(0 < len(batch) == len(set(batch)) for batch in later)

        held = feed_of(source, Layout(before, multiple=ranks), 0, epochs, ResidentFeed)
        (rest,) = held.items(range(1, len(plain) + 1))
        for item, batch in zip(items, plain, strict=True):
            head, rest = held.split(rest, 1)
            (rows,) = head.batch["rows"][:, :before]
            assert (head.position, rows[rows >= 0].tolist()) == (item.position, batch)
            assert (head.batch["rows"] % length == head.index).all()


def test_a_released_run_by_epochs_keeps_its_full_batches():
    source = ArraySource({"inputs": np.arange(100)})
    assert count_steps(source, 2, 32, 1, 32) == 7
    feed = feed_of(source, Layout(32), 32, epochs=2)
    assert [item.position for item in feed.items(range(6))] == [*range(64, 225, 32)]
    assert feed.position_to_save() == 32


def weighted(weights):
    source = ArraySource({"inputs": np.arange(5)})
    source.sample_weights = weights
    return source


def test_examples_are_drawn_in_proportion_to_sample_weights_and_seek():
    source = weighted([0, 1, 3, 6, 0])
    whole = real_rows([feed_of(source, Layout(400)).items(range(100))])
    drawn, shares = np.ravel(whole), np.array([0, 0.1, 0.3, 0.6, 0])
    pairs = np.bincount(5 * drawn[1:] + drawn[:-1], minlength=25) / len(drawn)
    np.testing.assert_allclose(pairs, np.outer(shares, shares).ravel(), rtol=0.15)
    feeds = (feed_of(source, Layout(400, rank, 3), {"examples": 39_200}) for rank in range(3))
    assert real_rows(feed.items(range(2)) for feed in feeds) == whole[98:]
    sets = [Data(weighted(w), None) for w in ([1, 1, 1, 1, 2], [1, 1, 1, 1, 3], None)]
    assert len({str(data_record(data, inspect_data(data))["sets"]) for data in sets}) == 3


@pytest.mark.parametrize(
    "weights", [[1, 2], [1, 1, -1, 1, 1], [1, np.nan, 1, 1, 1], [0] * 5, lambda: 1, [*"abcde"]]
)
def test_bad_sample_weights_are_refused_at_the_start(weights):
    data = Data(weighted(weights), None)
    with pytest.raises(UsageError, match="sample_weights"):
        data_record(data, inspect_data(data))


@pytest.mark.parametrize(
    ("key", "values"),
    [
        ("label", [0, 1, 3]),
        ("label", [0, 1, -1]),
        ("label", [0, 1, 1.5]),
        ("label", [0, 1, np.nan]),
        ("label", [[0, 1], [2, 2], [1, 3]]),
        ("targets", [[0, 1], [2, 2], [1, 3]]),
    ],
)
def test_a_label_outside_the_classes_names_its_example(key, values):
    source = ArraySource({key: np.array(values)})
    assert len(list(eval_batches(source, Layout(2), max_examples=2, num_classes=3))) == 1
    with pytest.raises(RunError, match=r"example 2: .* 3 classes allow 0 to 2"):
        list(eval_batches(source, Layout(2), num_classes=3))


class Compose:
    def __call__(self, *inputs, **more):
        raise AssertionError


@pytest.mark.parametrize(
    ("augment", "added"),
    [
        *((own, 0) for own in (False, True, None, Compose(), abs, lambda image, p=0.5: 1 / 0)),
        (lambda row, generator: {"inputs": row["inputs"] + 1}, 1),
        (lambda row, rng=None: {"inputs": row["inputs"] + 1}, 1),
    ],
)
def test_only_an_augment_that_takes_a_generator_is_called(augment, added):
    source = ArraySource({"inputs": np.zeros(4)})
    source.augment = augment
    inspect_data(Data(source, None))
    assert real_rows([train_batches(source, Layout(2), range(1), 0, 0)]) == [[added] * 2]


@pytest.mark.parametrize("in_order", [True, False])
def test_the_start_of_a_sorted_set_gets_a_warning(in_order, caplog):
    labels = np.arange(100) % 4
    source = ArraySource({"label": np.sort(labels) if in_order else labels})
    EvalFeed(source, Layout(8), 100, 4)
    assert not caplog.text
    EvalFeed(source, Layout(8), 30, 4)
    FirstExamples(source, 8)
    assert caplog.text.count("sorted by class") == 2 * in_order


def test_files_are_hashed_again_only_when_they_change(tmp_path, monkeypatch):
    hashed, checksum = [], fingerprinting.checksum
    monkeypatch.setattr(fingerprinting, "checksum", lambda p: hashed.append(p) or checksum(p))
    (path := tmp_path / "a").write_text("one")
    first = fingerprint_files([path])
    assert fingerprint_files([path]) == first and len(hashed) == 1
    path.write_text("other")
    assert fingerprint_files([path]) != first
    path.write_text("one")
    assert fingerprint_files([path]) == first
