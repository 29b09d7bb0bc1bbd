"""The drop-ins in a plain Kauldron project on 4 devices. test_drop_ins.py runs this file."""

import dataclasses
import json
import logging
import re
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
import tensorflow as tf
from etils import epath
from jax.experimental import checkify
from kauldron import kd

from tests.backends.kauldron import parts
from trainkeel.backends.kauldron import (
    CheckpointedEvaluator,
    ChecksummedCheckpointer,
    SafeMetricWriter,
    SafePipeline,
    config_file,
)
from trainkeel.backends.kauldron.pipeline import ResumableIterator
from trainkeel.base import secrecy
from trainkeel.base.errors import RunError, Stopped, UsageError
from trainkeel.safety.resumable_pass import EvalContext

EVERY_4 = kd.evals.EveryNSteps(4, skip_first=True)


def leaves(tree):
    return [np.asarray(leaf).tolist() for leaf in jax.tree.leaves(tree)]


def outcome(aux):
    values = aux.compute()
    seen = values.summary_values["summaries/seen"].tensor.tolist()
    return leaves([values.loss_values, values.metric_values]), seen


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Beside Kauldron's own evaluator, and with every other drop-in."""
    ds = parts.grain(96, 16)
    base = parts.trainer(tmp_path_factory.mktemp("trained"))
    trainer = base.replace(
        train_ds=SafePipeline(pipeline=base.train_ds),
        checkpointer=ChecksummedCheckpointer(save_interval_steps=4, max_to_keep=3),
        evals={
            "stock": kd.evals.Evaluator(run=EVERY_4, ds=ds),
            "ours": CheckpointedEvaluator(run=EVERY_4, ds=ds, save_every=2),
        },
    )
    return trainer, trainer.train()[0]


@pytest.fixture
def evaluator(trained, tmp_path):
    def make(ds, workdir=tmp_path, root=None, **options):
        evals = {"eval": CheckpointedEvaluator(run=EVERY_4, ds=ds, save_every=2, **options)}
        return parts.trainer(workdir, evals=evals, **root or {}).evals["eval"]

    return make


def test_evaluations_at_three_steps_equal_the_stock_evaluators(trained):
    rows = trained[0].writer.rows
    stock, ours = (
        {key[1:]: value.item() for key, value in rows.items() if key[0] == name}
        for name in ("stock", "ours")
    )
    assert [ours.pop((step, "examples")) for step in (4, 8, 12)] == [96] * 3
    assert ours == stock
    assert len({stock[step, "losses/total"] for step in (4, 8, 12)}) == 3


def test_a_resume_past_a_flipped_bit_is_exact_and_stock_kauldron_reads_the_checkpoints(
    trained, tmp_path, caplog
):
    trainer, state = trained
    workdir = epath.Path(shutil.copytree(trainer.workdir, tmp_path / "run"))

    def flip(step):
        folder = tmp_path / "run" / "checkpoints" / f"ckpt_{step}"
        names = json.loads((folder / "manifest.json").read_text())["files"]
        path = folder / max((n for n in names if "/d/" in n), key=lambda n: names[n]["size"])
        content = bytearray(path.read_bytes())
        content[len(content) // 2] ^= 1
        path.write_bytes(content)

    def again():
        saver = ChecksummedCheckpointer(save_interval_steps=4)
        return trainer.replace(workdir=workdir, checkpointer=saver, evals={})

    flip(12)
    with pytest.raises(RunError, match="ckpt_12 is damaged"):
        again().checkpointer.restore(state, step=12)
    assert leaves(again().train()[0]) == leaves(state)
    assert "ckpt_12 is damaged" in caplog.text
    assert len(list(workdir.glob("set_aside/12-damaged-*/manifest.json"))) == 1
    stock = kd.ckpts.Checkpointer(workdir=workdir, save_interval_steps=1)
    assert int(stock.restore(state, donate=False).step) == 12
    for step in (4, 8, 12):
        flip(step)
    with pytest.raises(RunError, match="Every checkpoint"):
        again().train()


def test_random_keys_are_saved_and_weights_that_arent_finite_are_not(trained, tmp_path):
    state = trained[1].replace(collections={"key": jax.random.key(7)})
    with ChecksummedCheckpointer(workdir=tmp_path, save_interval_steps=1) as saver:
        saver.save(state, step=1)
        assert saver.restore(state, donate=False).collections["key"] == jax.random.key(7)
        broken = state.replace(params=jax.tree.map(lambda a: a * np.nan, state.params))
        with pytest.raises(RunError, match="not finite at step 2"):
            saver.save(broken, step=2)
        assert saver.all_steps == [1]


def test_an_interrupted_evaluation_continues_on_a_store_with_no_rename(
    trained, evaluator, tmp_path, caplog
):
    caplog.set_level(logging.INFO)
    state, ds = trained[1], parts.Stream(size=103, batch_size=16)
    # A local name, because epath's mock lets a gs:// path through to the network.
    ours = evaluator(ds, workdir=tmp_path / "mocked" / "run")
    stream, folder = ours.ds, tmp_path / "bucket" / "run" / "evals" / "eval"

    def local(path):
        return tmp_path / "bucket" / Path(path).relative_to(tmp_path / "mocked")

    def refuse(*_, **__):
        raise AssertionError("a bucket has no such operation")

    others = "copy glob isdir listdir mkdir remove rename replace rmtree stat walk"
    with epath.testing.mock_epath(
        exists=lambda _, path: local(path).exists(),
        open=lambda _, path, mode: local(path).open(mode),
        makedirs=lambda _, path, **__: local(path).mkdir(parents=True, exist_ok=True),
        **dict.fromkeys(others.split(), refuse),
    ):
        whole = outcome(ours.evaluate(state, 1))
        assert whole[1] == list(range(103))
        stream.fail_at.append(6)
        with pytest.raises(RunError, match="eval batch 6 failed on rank 0: OSError"):
            ours.evaluate(state, 2)
        (newest,) = folder.glob("2-*/progress-1.msgpack")
        newest.write_bytes(newest.read_bytes()[:-9])  # as a kill in that write would leave it
        stream.fail_at.clear()
        assert outcome(ours.evaluate(state, 2)) == whole
        assert "is damaged" in caplog.text and "after batch 2" in caplog.text

        stream.reads.clear()
        assert outcome(ours.evaluate(state, 2)) == whole
        assert stream.reads == list(range(1, 8))
        other = state.replace(params=jax.tree.map(lambda a: a * 2, state.params))
        assert outcome(ours.evaluate(other, 2))[0] != whole[0]
    assert not (tmp_path / "mocked").exists()


@dataclasses.dataclass(kw_only=True, frozen=True)
class Skipping(parts.Stream):
    """Its data can change after the first batch, while its settings stay the same."""

    skip: int = dataclasses.field(default=0, repr=False)

    def _batches(self):
        return (b for number, b in enumerate(super()._batches(), 1) if number != self.skip)


@pytest.mark.parametrize(
    ("skip", "message", "rows"),
    [(0, "after batch 3", [*range(80)]), (2, "has changed", [*range(16), *range(32, 80)])],
)
def test_a_stopped_evaluation_continues_unless_its_data_has_changed(
    skip, message, rows, trained, evaluator, caplog
):
    caplog.set_level(logging.INFO)
    context = EvalContext(should_stop=iter([False, False, True]).__next__)
    with pytest.raises(Stopped):
        evaluator(Skipping(size=80, batch_size=16), context=context).evaluate(trained[1], 1)
    again = evaluator(Skipping(size=80, batch_size=16, skip=skip))
    assert outcome(again.evaluate(trained[1], 1))[1] == rows
    assert message in caplog.text


class Zeroed(kd.ckpts.InitTransform):
    def transform(self, state):
        assert state.opt_state is None
        return state.replace(params=jax.tree.map(lambda a: a * 0, state.params))


def test_num_batches_cache_discard_opt_and_init_transform(trained, evaluator):
    options = {"num_batches": 3, "cache": True, "discard_opt": True, "init_transform": Zeroed()}
    ours = evaluator(parts.Stream(size=96, batch_size=16), **options)
    for step in (1, 2):
        aux = ours.evaluate(trained[1], step)
        assert outcome(aux)[1] == list(range(48))
        assert aux.compute().loss_values["losses/total"] == pytest.approx(np.log(4))
    assert ours.ds.reads == [1, 2, 3]


def test_a_result_isnt_reused_once_the_data_has_grown(trained, evaluator):
    for size in (32, 35):  # the first batch is the same
        rows = {name: column[:size] for name, column in parts.arrays(40).items()}
        ds = kd.data.InMemoryPipeline(loader=rows.copy, batch_size=16, num_epochs=1)
        assert outcome(evaluator(ds).evaluate(trained[1], 12))[1] == list(range(size))


def test_a_batch_size_set_on_the_wrapper_is_refused():
    with pytest.raises(UsageError, match=r"pipeline\.batch_size"):
        SafePipeline(pipeline=parts.grain(32, 16), batch_size=8)


def test_checkify_errors_and_data_that_is_empty_or_endless_are_raised(trained, evaluator):
    state = trained[1]
    broken = state.replace(params=jax.tree.map(lambda a: a + np.inf, state.params))
    checked = evaluator(parts.grain(16, 16), checkify_error_categories=checkify.nan_checks)
    with pytest.raises(checkify.JaxRuntimeError, match="nan"):
        checked.evaluate(broken, 1)
    with pytest.raises(UsageError, match="is empty"):
        evaluator(parts.Stream(size=0, batch_size=16)).evaluate(state, 1)
    with pytest.raises(UsageError, match="never ends"):
        evaluator(parts.grain(16, 16, num_epochs=None)).evaluate(state, 1)


def test_a_summary_sharded_over_four_devices_arrives_whole(tmp_path):
    written = {}

    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Writer(SafeMetricWriter):
        def write_histograms(self, step, arrays, num_buckets=None):
            written.update(arrays)

        def write_texts(self, step, texts):
            written.update(texts)

    trainer = parts.trainer(
        tmp_path,
        train_ds=parts.Stream(size=640, batch_size=64),
        num_train_steps=0,
        sharding=kd.sharding.ShardingStrategy(aux=None),
        writer=Writer(),
    )
    state, aux = trainer.train()
    assert [s.data.shape for s in aux.summary_states["seen"].index.addressable_shards] == [
        (16,)
    ] * 4
    assert written["summaries/seen"].tolist() == list(range(64))
    assert list(tmp_path.glob("train/events.out.tfevents.*"))

    jax.tree.map(lambda array: array.delete(), state.params)  # to read one would now raise
    trainer.writer.write_param_overview(0, state.params)
    assert "| `Dense_0.kernel` | (6, 8) | float32 |" in written["parameters"]
    assert written["parameters"].endswith("Total: 92")


def test_a_cursor_seeks_in_tf_data_and_notices_data_that_differs():
    class Numbers:
        def __iter__(self):
            ds = tf.data.Dataset.range(100).shuffle(100, seed=None).batch(4)
            return kd.data.iters.TFDataIterator(source=self, iter=iter(ds))

    first = ResumableIterator(Numbers())
    for count in range(1, 8):
        next(first)
        mark = first.position(snapshot=count == 5).pack()
    second = ResumableIterator(Numbers())
    assert second.seek(mark) and mark["snapshot_at"] == 5
    assert leaves(list(second)) == leaves(list(first))

    replayed = ResumableIterator([1, 2, 3])
    next(replayed), next(replayed)
    assert ResumableIterator([1, 2, 3]).seek(replayed.position().pack())
    assert not ResumableIterator([2, 1, 3]).seek(replayed.position().pack())


def test_overrides_reach_references_and_misspelt_ones_are_refused():
    cfg = config_file.load("tests/backends/kauldron/sample_config.py")
    config_file.override(cfg, "num_train_steps", 7)
    config_file.override(cfg, "model.width", 5)
    record = config_file.recorded_settings(cfg)
    assert (record["schedules.learning_rate.2"], record["model.width"]) == (7, 5)
    for key, hint in {"model.widht": "width", "modle.width": "model"}.items():
        with pytest.raises(UsageError, match=f"Did you mean {hint}"):
            config_file.override(cfg, key, 5)
    with pytest.raises(UsageError, match=r"Can't set cfg\.seed"):
        config_file.override(cfg, "seed", "three")


def test_a_short_secret_and_what_follows_from_it_stay_out_of_the_record(monkeypatch):
    monkeypatch.setenv("TRAINKEEL_HIDE", "")
    monkeypatch.setenv("MY_TOKEN", "cat")
    monkeypatch.setenv("MY_SECRET", "4711")
    monkeypatch.setattr(secrecy, "_known", {})
    word, pin = "${oc.env:MY_TOKEN}", "${oc.decode:${oc.env:MY_SECRET}}"
    cfg = config_file.load("tests/backends/kauldron/sample_config.py")
    overrides = {"aux": [f"x/{word}"], "num_train_steps": pin, "model.width": 5}
    concealed = config_file.apply_overrides(cfg, overrides)
    assert (list(cfg.aux), cfg.num_train_steps) == (["x/cat"], 4711)
    record = config_file.recorded_settings(cfg) | concealed
    assert (record["aux.0"], record["schedules.learning_rate.2"]) == (word, pin)
    assert record["model.width"] == 5 and not re.search(r"\b(cat|4711)\b", str(record))
    secrecy._pattern.cache_clear()


def test_the_drop_ins_resolve_in_a_config_as_the_docs_show(tmp_path):
    with kd.konfig.imports():
        from trainkeel.backends import kauldron as keel

    cfg = config_file.load("tests/backends/kauldron/sample_config.py")
    cfg.workdir, own = str(tmp_path), cfg.evals["eval"]
    cfg.train_ds = keel.SafePipeline(pipeline=cfg.train_ds)
    cfg.writer = keel.SafeMetricWriter()
    cfg.checkpointer = keel.ChecksummedCheckpointer(save_interval_steps=1000)
    cfg.evals = {"eval": keel.CheckpointedEvaluator(run=own.run, ds=own.ds)}
    trainer = kd.konfig.resolve(cfg)
    assert (trainer.train_ds.batch_size, trainer.train_ds.pipeline.seed) == (16, 3)
    assert isinstance(trainer.evals["eval"].writer, SafeMetricWriter)
    assert trainer.checkpointer.latest_step is None
