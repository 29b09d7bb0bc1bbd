"""experiment=lora, against a plain peft loop."""

import pytest
from safetensors.numpy import load_file

from tests.harness import Run, needs_backend
from tests.samples.chat import sums, write_lines, write_model
from trainkeel import UsageError
from trainkeel.drill import run_drill
from trainkeel.loggers import Logger

peft = pytest.importorskip("peft")

import torch  # noqa: E402
from safetensors.torch import save_model  # noqa: E402
from transformers import AutoModelForCausalLM, AutoTokenizer  # noqa: E402

from starter.torch.lora import lora  # noqa: E402
from starter.torch.pretrained import causal_lm  # noqa: E402
from tests.samples.architectures import batch_of  # noqa: E402

pytestmark = [pytest.mark.slow, needs_backend("torch")]
STEPS, ROWS, LR = 5, 6, 0.01


class KeepsAnswers(Logger):
    def start(self, run):
        self.folder = run.folder

    def write(self, step, values):
        if text := values.get("answers/0"):
            (self.folder / "answer.txt").write_text(text.value, newline="")


def recipe(folder, name=None):
    train, held = (write_lines(folder / f"{n}.jsonl", sums(ROWS, n)) for n in (0, 50))
    name = name or write_model(folder / "model")
    return "experiment=lora", f"model.name={name}", f"data.path={train}", f"data.eval_path={held}"


@pytest.mark.parametrize(
    ("name", "more"),
    [
        pytest.param(None, (), id="tiny"),
        pytest.param(
            None,
            ("cluster.processes=2", "cluster.sharding=fsdp", "train.microbatches=2"),
            id="sharded",
            marks=pytest.mark.exhaustive,
        ),
        pytest.param(
            "HuggingFaceTB/SmolLM2-135M-Instruct", (), id="SmolLM2", marks=pytest.mark.exhaustive
        ),
    ],
)
def test_it_trains_answers_and_exports_as_plain_peft_does(name, more, tmp_path):
    job, lr = recipe(tmp_path, name), LR / 10 if name else LR
    name = name or tmp_path / "model"
    tokenizer = AutoTokenizer.from_pretrained(name)
    torch.manual_seed(0)
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", r=2, lora_alpha=6, target_modules=["q_proj", "v_proj"]
    )
    base = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model = peft.get_peft_model(base, config).train()
    save_model(model, tmp_path / "start.safetensors")
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr, weight_decay=0), []
    for _ in range(STEPS):
        loss = model(**batch_of(tokenizer, sums(ROWS))).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())

    run = Run(
        tmp_path / "run",
        *(*job, *more, "model.rank=2", "model.alpha=6", "model.layers=[q_proj,v_proj]"),
        *(f"train.steps={STEPS}", f"train.batch_size={ROWS}", "train.log_every=1"),
        *(f"optimizer.lr={lr}", "schedule=constant", "schedule.warmup_steps=0"),
        *("checkpointer.every=2", "hooks.answers.count=1", "hooks.answers.tokens=6"),
        f"+logger.answers._target_={__name__}.KeepsAnswers",
        *(f"run.init_from={tmp_path}/start.safetensors", f"run.remote={tmp_path}/remote"),
    )
    output = run.train().output
    found = list(run.curve("train/loss").values())
    print(f"{losses=}\n{found=}")
    assert found == pytest.approx(losses, abs=1e-4) and losses[-1] < losses[0] - 0.05

    adapter = tmp_path / "remote/exports/adapter"
    base = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    loaded, held = peft.PeftModel.from_pretrained(base, adapter), sums(ROWS, 50)
    whole = AutoModelForCausalLM.from_pretrained(adapter.with_name("hf"))
    for export, folder in (loaded, adapter), (whole, adapter.with_name("hf")):
        with torch.no_grad():
            loss = export(**batch_of(AutoTokenizer.from_pretrained(folder), held)).loss.item()
        assert run.result["metrics"]["eval/loss"] == pytest.approx(loss, abs=1e-5)
    assert load_file(run.dir / "exports/best_adapter/adapter_model.safetensors").keys() == (
        peft.get_peft_model_state_dict(model, save_embedding_layers=False).keys()
    )

    prompt = tokenizer.apply_chat_template(
        held[0]["messages"][:1], add_generation_prompt=True, return_tensors="pt"
    )
    tokens = whole.generate(**prompt, max_new_tokens=6, do_sample=False)
    answer = tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)
    logged = (run.dir / "answer.txt").read_bytes().decode()
    assert (
        f"Answer: {answer.strip()}\nExpected: 125050" in logged and output.count("Expected: ") == 1
    )

    first, last = (
        sum(path.stat().st_size for path in (run.dir / f"checkpoints/{step}/state").iterdir())
        for step in (2, STEPS)
    )
    assert last < first / 5


@pytest.mark.parametrize("layers", [["q_proj"], ["embed_tokens"], ["lm_head"]])
@pytest.mark.filterwarnings("ignore::UserWarning")  # peft's, of tied weights
def test_an_adapter_trains_on_or_is_merged(layers, tmp_path):
    base = AutoModelForCausalLM.from_pretrained(write_model(tmp_path / "base", 16))
    config = peft.LoraConfig(r=2, target_modules=layers, init_lora_weights=False)
    earlier, name = peft.get_peft_model(base, config), str(tmp_path / "earlier")
    earlier.save_pretrained(name, save_embedding_layers=False)
    tokens = torch.arange(9)[None]
    adapted, whole = lora(name), causal_lm(name)
    whole.save_pretrained(tmp_path / "whole")
    for model in adapted, whole, AutoModelForCausalLM.from_pretrained(tmp_path / "whole"):
        torch.testing.assert_close(model(tokens).logits, earlier(tokens).logits, atol=1e-4, rtol=0)
    assert all(p.requires_grad == ("lora_" in key) for key, p in adapted.named_parameters())
    assert all(param.requires_grad for param in whole.parameters())
    with pytest.raises(UsageError, match="has its own rank"):
        lora(name, rank=4)


def test_an_adapter_whose_weights_would_not_be_loaded_is_refused(tmp_path):
    """One that was made for the model without its head has other names for them."""
    base = AutoModelForCausalLM.from_pretrained(write_model(tmp_path / "base", 16)).model
    peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj"])).save_pretrained(tmp_path)
    with pytest.raises(UsageError, match="doesn't fit"):
        lora(str(tmp_path))


def test_the_adapter_is_in_float32_and_on_layers_that_exist(tmp_path):
    name = str(write_model(tmp_path, 16))
    types = {(p.requires_grad, p.dtype) for p in lora(name, dtype="bfloat16").parameters()}
    assert types == {(True, torch.float32), (False, torch.bfloat16)}
    with pytest.raises(UsageError, match="has no 'k'"):
        lora(name, layers=["q_proj", "k"])


def test_a_missing_extra_is_named_before_anything_is_written(tmp_path):
    run = Run(tmp_path / "run", *recipe(tmp_path), "+model._needs_.not_installed=lora")
    assert "pip install -e '.[lora]'" in run.train(code=2).output and not run.dir.exists()


@pytest.mark.exhaustive
@pytest.mark.timeout(3600)
def test_it_passes_the_drill(tmp_path):
    job = [*recipe(tmp_path), "model.dropout=0.1", "hooks.answers.tokens=4"]
    verdicts = run_drill(job, folder=tmp_path, show=print)
    assert {verdict.status for verdict in verdicts} == {"pass"}, verdicts
