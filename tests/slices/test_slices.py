"""train.slices trains as a plain loop would, and refuses what would depend on the ranks."""

import weakref

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.harness import PLAIN, Run, backends, needs_backend, python
from tests.slices import parts
from tests.slices.test_drawn import CADENCE
from trainkeel.backends.slices import Plan
from trainkeel.data.batches import Shuffled
from trainkeel.drill import run_drill

pytestmark = [pytest.mark.slow, pytest.mark.long]
exhaustive = pytest.mark.exhaustive


def job(backend, task="Weighted", *more):
    target = f"task._target_=tests.slices.on_{backend}.{task}"
    keys = "model.hidden=[16,10]", "model.dropout=0.2", "train.batch_size=22", "train.slices=4"
    return (f"backend={backend}", *CADENCE, *parts.data("Weighted", 4), target, *keys, *more)


@needs_backend("torch")
@pytest.mark.parametrize("backend", backends())
def test_a_plain_loop_makes_the_same_updates_and_batch_statistics(backend, tmp_path):
    import torch

    from tests.slices.on_torch import Normalised

    run = Run(
        tmp_path / "run",
        *job(backend, "Weighted", f"model._target_=tests.slices.on_{backend}.Normalised"),
        *("+task.noise=0", "model.dropout=0", "train.batch_size=20", "train.clip_norm=0.3"),
        *("optimizer=sgd", "optimizer.lr=0.5", "optimizer.momentum=0", "optimizer.weight_decay=0"),
        *("schedule=constant", "schedule.warmup_steps=0", "evaluator=none"),
    )
    model, source = Normalised((12,), 4, [16], 0.0), parts.Weighted()
    names = {"0.weight": "first.kernel", "0.bias": "first.bias", "1.weight": "norm.scale"}
    names |= {"1.bias": "norm.bias", "1.running_mean": "norm.mean", "4.bias": "head.bias"}
    names |= {"4.weight": "head.kernel"}

    def weights_at(step):
        run.train(f"train.steps={step}")
        saved = load_file(run.dir / "model.safetensors")
        own = {k: saved[k] if backend == "torch" else saved[name].T for k, name in names.items()}
        return {name: torch.tensor(array) for name, array in own.items()}

    model.load_state_dict(weights_at(1), strict=False)
    model[2].approximate = "tanh" if backend == "jax" else "none"
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for step in range(1, 4):
        rows = Shuffled(70, 0).indices(20 * step, 20 * step + 20)
        before, means = model[1].running_mean.clone(), []
        optimizer.zero_grad()
        for own in rows.reshape(4, 5):
            model[1].running_mean.copy_(before)
            logits = model(torch.tensor(source.inputs[own]))
            losses = -logits.log_softmax(1)[range(5), source.labels[own]]
            (losses @ torch.tensor(source.weights[own]) / source.weights[rows].sum()).backward()
            means.append(model[1].running_mean.clone())
        model[1].running_mean.copy_(torch.stack(means).mean(0))
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        optimizer.step()
    for name, array in weights_at(4).items():
        np.testing.assert_allclose(array, model.state_dict()[name], atol=2e-6, err_msg=name)


@pytest.mark.parametrize(
    ("backend", "mistake", "told"),
    [
        pytest.param(backend, mistake, told, marks=needs_backend(backend))
        for backend, mistake, told in [
            ("torch", "coupled", "declares coupled_rows"),
            ("torch", "counter", "changes task.calls"),
            ("torch", "first batch", "changes task.scale"),
            ("torch", "activation", "task.logits can be read only in the loss"),
            ("torch", "buffer", "changes MLP.seen"),
            ("torch", "reads", "read it only in the loss function"),
            ("torch", "stat", "Each rank would count own"),
            ("jax", "buffer", "changes the model's seen"),
            ("jax", "reads", "read it only in the loss function"),
        ]
    ],
)
def test_a_step_that_would_depend_on_the_ranks_is_refused(backend, mistake, told, tmp_path):
    run = Run(tmp_path / "run", *job(backend, "Mistaken", f"+task.mistake={mistake}"))
    assert told in run.train(code=1 if mistake == "activation" else 2).output
    assert run.checkpoints == ([4] if mistake == "first batch" else [])


@needs_backend("torch")
@pytest.mark.parametrize(
    ("keys", "told"),
    [
        ("cluster.processes=3", "one of these numbers: 1, 2, 4"),
        ("train.microbatches=2", "Set train.microbatches=1"),
        pytest.param("train.slices=23", "more than train.batch_size", marks=exhaustive),
        pytest.param(
            "cluster.sharding=fsdp train.compile=true", "train.compile=false", marks=exhaustive
        ),
        pytest.param("backend=kauldron", "use backend=jax", marks=exhaustive),
    ],
)
def test_settings_that_would_break_the_promise_are_refused(keys, told, tmp_path):
    run = Run(tmp_path / "run", *job("torch"))
    assert told in run.train(*keys.split(), code=2).output
    assert not run.dir.exists()


def test_a_backend_that_has_no_slices_says_so(tmp_path):
    assert (
        "has no train.slices"
        in Run(tmp_path / "run", *PLAIN).train("train.slices=2", code=2).output
    )


@pytest.mark.parametrize("backend", [*backends("torch"), pytest.param("jax", marks=exhaustive)])
def test_one_process_replays_and_evaluates_a_run_of_four(backend, tmp_path):
    run = Run(tmp_path / "run", *job(backend), "cluster.processes=4", "cluster.sharding=fsdp")
    run.train()
    replay = python("-m", "trainkeel", "replay", run.dir, "--step", "11").output
    assert "reproduced the logged curves exactly, up to step 12" in replay
    alone = run.evaluated("cluster.processes=1")["metrics"]
    assert alone["eval/loss"] == run.result["metrics"]["eval/loss"]


@needs_backend("torch")
def test_the_drill_continues_on_another_count_to_the_same_bits(tmp_path):
    [verdict] = run_drill(job("torch"), trials=["processes"], folder=tmp_path)
    assert verdict.status == "pass" and "from 1 to 2" in verdict.detail, verdict
    assert "the same bits" in verdict.detail


@needs_backend("torch")
def test_torch_keeps_one_partial_sum_for_each_level():
    import torch

    from trainkeel.backends.torch.slices import OrderedSum

    for count, most in ((64, 6), (63, 1), (96, 6)):
        ordered, storages, peak = OrderedSum(Plan(count, 1, sharded=False)), weakref.WeakSet(), 0
        for _ in range(count):
            term = torch.ones(8)
            storages.add(term.untyped_storage())
            ordered.add(term)
            del term
            ordered.piece()
            peak = max(peak, len(storages))
        assert peak == most and ordered.whole().tolist() == [count] * 8


@needs_backend("jax")
def test_jax_keeps_one_partial_sum_for_each_level():
    import jax

    from trainkeel.backends.jax.shardings import Shardings
    from trainkeel.backends.jax.slices import Slices
    from trainkeel.config.schema import Cluster

    on = Shardings(jax.devices()[:1], Cluster.model_construct(sharding="replicated"), 1)
    weights = np.zeros(2**18, np.float32)

    def gradients_held(count):
        def total(weights, rows):
            return Slices(count, on, False).sum(
                lambda w, own, _: (w * own.sum(), {}), weights, rows
            )

        program = jax.jit(total).lower(weights, np.ones(count, np.float32)).compile()
        return program.memory_analysis().temp_size_in_bytes / weights.nbytes

    assert gradients_held(64) < 6 + 3 and gradients_held(63) < 3
