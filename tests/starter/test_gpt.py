"""`experiment=gpt` at a tiny size: tied embeddings, samples, and the figures under perf/."""

import pytest
from safetensors.numpy import load_file

from starter.shapes import transformer_flops
from tests.harness import Run, backends, needs, needs_backend, sampled_on
from trainkeel.drill import run_drill
from trainkeel.engine.performance import peak_flops

TINY_GPT = (
    *("experiment=gpt", "model.width=32", "model.depth=1", "data.seq_len=8", "train.batch_size=6"),
    *("evaluator.max_examples=16", "evaluator.batch_size=16", "hooks.samples.tokens=20"),
)
MUON = "optimizer=muon", "schedule=wsd"


@pytest.mark.slow
@pytest.mark.parametrize(
    "more",
    [
        pytest.param((), id="alone"),
        pytest.param(
            ("cluster.processes=2", "cluster.sharding=fsdp", "train.microbatches=2", *MUON),
            marks=pytest.mark.exhaustive,
            id="sharded",
        ),
    ],
)
@pytest.mark.parametrize("backend", backends())
def test_it_learns_to_recite_and_reports_its_speed(backend, more, tmp_path):
    (tmp_path / "text.txt").write_text("keel, hulls; " * 200)
    run = Run(
        tmp_path / "run",
        *(f"backend={backend}", *TINY_GPT, f"data.path={tmp_path}/text.txt", *more),
        *("train.steps=100", "train.log_every=40", "optimizer.lr=0.01", "schedule.warmup_steps=5"),
        *("hooks.samples.prompt=hull", "hooks.samples.temperature=0", "cluster.peak_flops=1e9"),
    )
    assert "\nhulls; keel, hulls; keel" in run.train().output
    assert not any(name.startswith("head") for name in load_file(run.dir / "model.safetensors"))

    rows = [row for row in run.rows if "train/loss" in row]
    assert len(rows) == 3
    for row in rows:
        tokens, devices = row["perf/steps_per_second"] * 6 * 8, 2 if more else 1
        assert row["perf/examples_per_second"] == pytest.approx(tokens / 8)
        assert row["perf/tokens_per_second"] == pytest.approx(tokens)
        flops = tokens * transformer_flops(context=8, vocabulary=256, width=32, depth=1)
        assert row["perf/mfu"] == pytest.approx(flops / devices / 1e9)


@pytest.mark.slow
@pytest.mark.parametrize("backend", backends())
def test_the_blocks_start_as_gpt2s_do(backend, tmp_path):
    still = (
        "train.steps=1",
        "optimizer.lr=0",
        "evaluator=none",
        "checkpointer=none",
        "~hooks.samples",
    )
    run = Run(tmp_path / "run", f"backend={backend}", "experiment=gpt", *still)
    run.train("model.width=64", "model.depth=2", "data.seq_len=8", "model.init_std=0.01")
    found = load_file(run.dir / "model.safetensors")
    matrix = {"jax": "kernel", "torch": "weight"}[backend]
    for layer, std in {"qkv": 0.01, "up": 0.01, "project": 0.005, "down": 0.005}.items():
        assert found[f"blocks.1.{layer}.{matrix}"].std() == pytest.approx(std, rel=0.05)
        assert not found[f"blocks.1.{layer}.bias"].any()


DOCUMENTS = (
    *("model=transformer", "task=language_model", "data=none", "model.width=16", "model.depth=1"),
    *(
        "~data.eval_examples",
        "data._target_=tests.samples.documents.data",
        "train.steps=2",
        "train.batch_size=2",
    ),
    *("evaluator.batch_size=2", "schedule.warmup_steps=0", "checkpointer=none"),
)


@pytest.mark.slow
@pytest.mark.parametrize("backend", backends())
def test_documents_in_one_row_have_the_loss_that_they_have_alone(backend, tmp_path):
    run = Run(tmp_path / "run", f"backend={backend}", *DOCUMENTS)
    run.train()
    metrics = run.result["metrics"]
    assert metrics["eval/loss"] == pytest.approx(metrics["eval/alone/loss"], abs=1e-6)


@pytest.mark.slow
@sampled_on("jax")
def test_a_model_that_mixes_documents_is_refused(backend, tmp_path):
    leaky = f"model._target_=tests.samples.documents.leaky_on_{backend}"
    output = Run(tmp_path / "run", f"backend={backend}", *DOCUMENTS, leaky).train(code=2).output
    assert "can't keep the documents" in output and "Traceback" not in output


@needs_backend("torch")
@pytest.mark.parametrize("tied", [False, True])
def test_the_flops_are_those_that_torch_counts(tied):
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.flop_counter import FlopCounterMode

    from starter.torch.transformer import Transformer

    model = Transformer((7,), 11, width=12, depth=3, heads=2, dropout=0, tie_embeddings=tied)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(torch.zeros(5, 7, dtype=torch.long)).sum().backward()
    assert model.flops_per_token * 5 * 7 == counter.get_total_flops()


def test_a_devices_peak_is_known_by_its_name():
    assert peak_flops("NVIDIA A100-SXM4-80GB") == 312e12
    assert peak_flops("TPU v5 lite") == 197e12
    assert peak_flops("cpu") == peak_flops("NVIDIA A10") == 0


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("backend", backends())
def test_it_passes_the_drill(backend, tmp_path):
    verdicts = run_drill([f"backend={backend}", *TINY_GPT, *MUON], folder=tmp_path, show=print)
    assert {verdict.status for verdict in verdicts} == {"pass"}, verdicts


@needs("transformers")
def test_samples_are_in_the_tokenizers_tokens(tmp_path):
    from transformers import AutoTokenizer

    from starter.hooks.samples import Samples
    from tests.samples.chat import write_model

    folder = str(write_model(tmp_path))
    expected = AutoTokenizer.from_pretrained(folder)("12", add_special_tokens=False).input_ids
    assert Samples(prompt="12", tokenizer=folder).prompt == expected != list(b"12")
