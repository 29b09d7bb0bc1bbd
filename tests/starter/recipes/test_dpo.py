"""experiment=dpo, against TRL's DPOTrainer."""

import pytest

from tests.harness import Run, needs_backend
from tests.samples.chat import write_lines
from trainkeel.drill import run_drill

peft = pytest.importorskip("peft")

import torch  # noqa: E402
from safetensors.torch import load_file  # noqa: E402
from transformers import AutoModelForCausalLM, AutoTokenizer  # noqa: E402

from tests.samples.architectures import DECODERS, write_model  # noqa: E402

pytestmark = [pytest.mark.slow, needs_backend("torch")]
exhaustive = pytest.mark.exhaustive
STEPS, LR, BETA = 3, 0.05, 0.2
SHARDED = "cluster.processes=2", "cluster.sharding=fsdp", "train.microbatches=2"


def pairs(start):
    return [
        {"prompt": f"{n} cubed?", "chosen": str(n**3), "rejected": "no idea"[: 2 + n % 5]}
        for n in range(start, start + 6)
    ]


def recipe(folder, architecture="llama", adapter=None):
    """An adapter is in a folder, so that TRL can start from the same one."""
    keys = {"resid_pdrop": 0.5} if architecture == "gpt2" else {}  # which DPO must turn off
    write_model(name := folder / "model", architecture, DECODERS[architecture] | keys)
    if adapter:
        config = peft.LoraConfig(
            task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=adapter == "new"
        )
        base = AutoModelForCausalLM.from_pretrained(name)
        peft.get_peft_model(base, config).save_pretrained(name := folder / "adapter")
    train, held = (write_lines(folder / f"{n}.jsonl", pairs(n)) for n in (7, 98))
    return (
        *("experiment=dpo", f"model={'lora' if adapter else 'pretrained'}", f"model.name={name}"),
        *(f"data.path={train}", f"data.eval_path={held}", f"data.tokenizer={folder}/model"),
    )


def by_trl(folder, adapter):
    """Returns the losses of plain gradient descent, the eval loss, and the trained model."""
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")

    def as_messages(row):
        roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
        return {key: [{"role": role, "content": row[key]}] for key, role in roles.items()}

    model = AutoModelForCausalLM.from_pretrained(folder / "model")
    if adapter:
        model = peft.PeftModel.from_pretrained(model, folder / "adapter", is_trainable=True)
    train, held = (datasets.Dataset.from_list([*map(as_messages, pairs(n))]) for n in (7, 98))
    options = {"use_cpu": True, "bf16": False, "report_to": []}
    trainer = trl.DPOTrainer(
        model,
        args=trl.DPOConfig(str(folder / "trl"), beta=BETA, **options),
        train_dataset=train,
        eval_dataset=held,
        processing_class=AutoTokenizer.from_pretrained(folder / "model"),
    )
    optimizer, losses = torch.optim.SGD(model.train().parameters(), LR), []
    for _ in range(STEPS):
        loss = trainer.compute_loss(model, trainer.data_collator(list(trainer.train_dataset)))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    trainer.router_aux_loss_coef = 0  # our evaluation leaves it out
    held_loss = trainer.compute_loss(model, trainer.data_collator(list(trainer.eval_dataset)))
    return losses, held_loss.item(), model


@pytest.mark.parametrize(
    ("architecture", "adapter", "more"),
    [
        pytest.param("gpt2", None, (), id="whole"),
        pytest.param("llama", "trained", ("train.microbatches=2",), id="trained adapter"),
        pytest.param("llama", "new", ("train.remat=true",), id="new adapter", marks=exhaustive),
        pytest.param("mixtral", None, (), id="experts", marks=exhaustive),
        pytest.param("llama", "trained", SHARDED, id="sharded", marks=exhaustive),
    ],
)
def test_the_losses_and_the_gradients_are_trls(architecture, adapter, more, tmp_path):
    """Under plain gradient descent, a weight's change is the sum of its gradients."""
    run = Run(
        tmp_path / "run",
        *(*recipe(tmp_path, architecture, adapter), *more, f"task.beta={BETA}"),
        *("optimizer=sgd", f"optimizer.lr={LR}", "optimizer.momentum=0", "train.clip_norm=null"),
        *("schedule=constant", "schedule.warmup_steps=0", "evaluator.batch_size=4"),
        *(f"train.steps={STEPS}", "train.batch_size=6", "train.log_every=1"),
    )
    run.train()
    losses, held_loss, model = by_trl(tmp_path, adapter)

    assert list(run.curve("train/loss").values()) == pytest.approx(losses, abs=1e-5)
    assert losses[-1] < losses[0] - 0.03
    assert run.result["metrics"]["eval/loss"] == pytest.approx(held_loss, abs=1e-5)
    expected = model.state_dict()
    for name, weight in load_file(run.dir / "model.safetensors").items():
        torch.testing.assert_close(weight, expected[name], atol=2e-6, rtol=0, msg=name)
    tokens, exported = torch.arange(9)[None], run.dir / "exports/hf"
    found = AutoModelForCausalLM.from_pretrained(exported)(tokens).logits
    torch.testing.assert_close(found, model.eval()(tokens).logits, atol=1e-4, rtol=0)


def test_eval_py_has_the_same_reference_and_init_from_is_refused(tmp_path):
    run = Run(tmp_path / "run", *recipe(tmp_path), "train.steps=3", "optimizer.lr=0.01")
    run.train()
    logged = run.result["metrics"]["eval/loss"]
    again = run.evaluated("evaluator.batch_size=5")["metrics"]["eval/loss"]
    assert again == pytest.approx(logged, abs=1e-5) and abs(logged - 0.693) > 0.01

    other = Run(tmp_path / "other", *run.overrides, f"run.init_from={run.dir}")
    assert "Set model.name to that run's exports/hf" in other.train(code=2).output


@exhaustive
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("adapter", [None, "trained"])
def test_it_passes_the_drill(adapter, tmp_path):
    verdicts = run_drill(recipe(tmp_path, adapter=adapter), folder=tmp_path, show=print)
    assert {verdict.status for verdict in verdicts} == {"pass"}, verdicts
