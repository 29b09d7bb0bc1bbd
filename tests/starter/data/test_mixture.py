"""`data=mixture`: the shares, the order within each source, and whole runs."""

import numpy as np
import pytest

from starter.data.mixture import mixture, take_turns
from tests.harness import Run, backends, sampled_on
from trainkeel import UsageError
from trainkeel.base.faults import Fault
from trainkeel.data import ArraySource, Data
from trainkeel.data.batches import Layout, eval_batches, train_batches


class Jittered(ArraySource):
    def augment(self, example, rng):
        return {"inputs": example["inputs"] + np.float32(rng.random() / 2)}


def numbers(start, size, classes=None, jitter=False):
    """Examples that say where they are from."""
    arrays = {"inputs": np.arange(start, start + size, dtype=np.float32)}
    train = (Jittered if jitter else ArraySource)(arrays)
    return Data(train, ArraySource({"inputs": -arrays["inputs"][: size // 2]}), classes)


def node(start, size, weight, **more):
    return {
        "_target_": f"{__name__}.numbers",
        "start": start,
        "size": size,
        "weight": weight,
    } | more


def trained_on(source, steps, position=0, layout=None, seed=0):
    items = train_batches(source, layout or Layout(20), range(steps), position, seed)
    return np.array([item.batch["inputs"] for item in items])


def test_each_batch_is_in_proportion_and_each_source_has_its_own_epochs():
    data = mixture({"a": node(1000, 7, 5), "b": node(2000, 900, 3), "c": node(3000, 33, 2)})
    found = trained_on(data.train, 200)
    for start, size, share in [(1000, 7, 10), (2000, 900, 6), (3000, 33, 4)]:
        own = found // 1000 == start // 1000
        assert (own.sum(1) == share).all()
        epochs = found[own][: own.sum() // size * size].reshape(-1, size)
        assert (np.sort(epochs) == np.arange(start, start + size)).all()
        assert len(epochs) == 1 or (epochs[0] != epochs[1]).any()
    halves = [trained_on(data.train, 50, 3000, Layout(20, rank, 2)) for rank in range(2)]
    np.testing.assert_array_equal(np.hstack(halves), found[150:])
    assert (trained_on(data.train, 1, seed=1) != found[0]).any()


@pytest.mark.parametrize("seed", range(5))
def test_any_weights_hold_at_any_position(seed):
    rng = np.random.default_rng(seed)
    weights = (10 ** rng.uniform(-4, 2, size=rng.integers(1, 7))).tolist()
    start = int(rng.integers(10**10))
    turns, later = (
        take_turns(weights, start, start + 999),
        take_turns(weights, start + 999, start + 999),
    )
    assert sorted(np.concatenate([taken for taken, _ in turns])) == [*range(999)]
    for weight, (taken, before), (_, after) in zip(weights, turns, later, strict=True):
        assert before + len(taken) == after
        assert abs(before - start * weight / sum(weights)) <= len(weights)


def test_each_eval_example_counts_once_and_a_weight_of_0_is_only_evaluated():
    data = mixture({"a": node(1000, 14, 1), "b": node(2000, 90, 0), "c": node(3000, 33, 9)})
    assert 2 not in trained_on(data.train, 20) // 1000
    own = [
        example["inputs"]
        for s in data.evals.values()
        for example in map(s.__getitem__, range(len(s)))
    ]
    items = eval_batches(data.eval, Layout(len(own)))
    pooled = next(items).batch["inputs"]
    assert list(data.evals) == ["a", "b", "c"] and sorted(pooled) == sorted(own)
    assert set(-pooled[:12] // 1000) == {1, 2, 3}


def test_a_final_set_is_not_pooled():
    sources = {"a": node(1000, 9000, 1), "b": node(20000, 90, 0), "c": node(30000, 900, 1)}
    data = mixture(sources, final_sets=["b"])
    pooled = [-data.eval[i]["inputs"] for i in range(len(data.eval))]
    assert sorted(pooled) == [*range(1000, 5500), *range(30000, 30450)] and len(data.evals["b"])
    with pytest.raises(UsageError, match="Name sources"):
        mixture(sources, final_sets=["eval"])


def with_test_set():
    data = numbers(0, 4)
    return Data(data.train, data.eval, evals={"test": data.eval})


def test_a_source_augments_only_its_own_examples_and_anew_each_time():
    found = trained_on(mixture({"a": node(0, 2, 1, jitter=True), "b": node(9, 99, 1)}).train, 2)
    assert len(set(found[found < 9])) == 20 and not (found[found >= 9] % 1).any()


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        ({}, "needs a source"),
        (
            {"a": {"_target_": f"{__name__}.with_test_set", "weight": 1}, "a_test": node(0, 4, 1)},
            "eval/a_test/",
        ),
        ({"a": node(0, 4, -1)}, r"data\.sources\.a needs a weight"),
        ({"a": node(0, 4, None)}, r"data\.sources\.a needs a weight"),
        ({"a": {"weight": 1}}, "must be a data config"),
        ({"a": node(0, 4, 1, workers=2)}, r"Set data\.workers"),
        ({"a": node(0, 4, 1, sise=2)}, r"Did you mean data\.sources\.a\.size"),
        ({"a": node(0, 4, 1, classes=3), "b": node(0, 4, 1, classes=4)}, "3 and 4"),
    ],
)
def test_refusals(sources, message):
    with pytest.raises(UsageError, match=message):
        mixture(sources)


def mixed_shards(folder):
    job = ["data=mixture", "task=language_model", "model=transformer", "model.width=16"]
    job += ["model.depth=1", "train.steps=12", "train.batch_size=8", "train.log_every=4"]
    job += ["schedule.warmup_steps=1", "optimizer.lr=0.03", "evaluator.batch_size=16"]
    shards = {
        "easy": np.arange(500) % 5 + 40,
        "noise": np.random.default_rng(0).integers(40, size=900),
    }
    for weight, (name, values) in enumerate(reversed(shards.items()), 1):
        values.astype("u2").tofile(folder / f"{name}.bin")
        keys = {"path": folder / f"{name}.bin", "seq_len": 8, "vocab_size": 64}
        job += [f"+data@data.sources.{name}=tokens", f"+data.sources.{name}.weight={weight}"]
        job += [f"data.sources.{name}.{key}={value}" for key, value in keys.items()]
    return job


@pytest.mark.slow
@sampled_on("torch")
def test_a_run_on_mixed_shards_has_a_loss_for_each(backend, tmp_path):
    run = Run(tmp_path / "run", f"backend={backend}", *mixed_shards(tmp_path), "checkpointer=none")
    run.train()
    easy, noise, both = (run.curve(f"eval/{name}loss")[12] for name in ("easy/", "noise/", ""))
    assert easy < 2 < np.log(40) < noise
    assert both == pytest.approx((49 * easy + 89 * noise) / (49 + 89))  # the held-out targets


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("backend", backends("jax", "torch", "kauldron"))
def test_it_resumes_exactly_on_two_ranks_whatever_the_workers(backend, tmp_path):
    job = (f"backend={backend}", *mixed_shards(tmp_path), "cluster.processes=2")
    whole, again = Run(tmp_path / "whole", *job), Run(tmp_path / "again", *job)
    whole.train()
    again.train("data.workers=1", code=75, fault=Fault("SIGTERM", "step", 5))
    again.train()
    again.assert_equals(whole)
    assert again.evaluated()["metrics"] == pytest.approx(whole.result["metrics"])


def test_tables_share_the_first_ones_categories_and_scales(tmp_path):
    pytest.importorskip("pyarrow")
    sources, reader = {}, {"_target_": "trainkeel.data.readers.table.table", "regress": True}
    for name, rows in {"a": "1,blue,10\n3,red,30\n", "b": "3,red,5\n9,red,7\n"}.items():
        (path := tmp_path / f"{name}.csv").write_text(f"x,colour,label\n{rows}")
        sources[name] = reader | {"path": str(path), "eval_fraction": 0, "weight": 1}
    data = mixture(sources)
    for train in (data.train, mixture(sources, data.derived).train):
        assert train[1]["inputs"].tolist() == train[2]["inputs"].tolist() == [1, 0, 1]
    assert (data.derived["label_mean"], data.derived["label_std"]) == (20, 10)


def test_a_source_keeps_its_sample_weights():
    mixed = mixture({"a": node(1000, 3, 1), "b": node(2000, 2, 1)}).train
    before, mixed.sources[0].sample_weights = mixed.fingerprint(), [1, 0, 1]
    assert set(trained_on(mixed, 5).ravel()) == {1000, 1002, 2000, 2001}
    assert mixed.fingerprint() != before
