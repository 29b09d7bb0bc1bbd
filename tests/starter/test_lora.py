"""experiment=lora, against a plain peft loop."""

import pytest
from safetensors.numpy import load_file

from tests.harness import Run, needs_backend
from tests.samples.chat import sums, write_lines, write_model
from trainkeel.drill import run_drill
from trainkeel.loggers import Logger

peft = pytest.importorskip("peft")

import torch  # noqa: E402
from safetensors.torch import save_model  # noqa: E402
from transformers import AutoModelForCausalLM, AutoTokenizer  # noqa: E402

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


def batch_of(tokenizer, rows):
    """As transformers wants it: padded, with an attention mask, and -100 outside the answers."""

    def tokens(messages, **options):
        return tokenizer.apply_chat_template(messages, **options)["input_ids"]

    inputs, labels = [], []
    for messages in (row["messages"] for row in rows):
        inputs.append(torch.tensor(tokens(messages)))
        labels.append(torch.full_like(inputs[-1], -100))
        for n in range(1, len(messages), 2):
            start = len(tokens(messages[:n], add_generation_prompt=True))
            answer = slice(start, len(tokens(messages[: n + 1])))
            labels[-1][answer] = inputs[-1][answer]

    def pad(tensors, value):
        return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=value)

    mask = pad([torch.ones_like(row) for row in inputs], 0)
    return {"input_ids": pad(inputs, 0), "labels": pad(labels, -100), "attention_mask": mask}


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
    with torch.no_grad():
        loss = loaded(**batch_of(tokenizer, held)).loss.item()
    assert run.result["metrics"]["eval/loss"] == pytest.approx(loss, abs=1e-5)
    assert load_file(run.dir / "exports/best_adapter/adapter_model.safetensors").keys() == (
        peft.get_peft_model_state_dict(model, save_embedding_layers=False).keys()
    )

    prompt = tokenizer.apply_chat_template(
        held[0]["messages"][:1], add_generation_prompt=True, return_tensors="pt"
    )
    stop = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": 0}
    tokens = loaded.generate(**prompt, max_new_tokens=6, do_sample=False, **stop)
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


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.path={}/other.jsonl", "line 1: it has question, answer. Give it messages"),
        pytest.param(
            "model.name={}/none", "a folder that save_pretrained", marks=pytest.mark.exhaustive
        ),
        pytest.param("model.layers=[q_proj,k]", "Choose from", marks=pytest.mark.exhaustive),
        ("+model._needs_.not_installed=lora", "pip install -e '.[lora]'"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(override, message, tmp_path):
    write_lines(tmp_path / "other.jsonl", [{"question": "Hi", "answer": "Yo"}])
    run = Run(tmp_path / "run", *recipe(tmp_path), override.format(tmp_path))
    output = run.train(code=2).output
    assert message in output and "Traceback" not in output and not run.dir.exists()


@pytest.mark.exhaustive
@pytest.mark.timeout(3600)
def test_it_passes_the_drill(tmp_path):
    job = [*recipe(tmp_path), "model.dropout=0.1", "hooks.answers.tokens=4"]
    verdicts = run_drill(job, folder=tmp_path, show=print)
    assert {verdict.status for verdict in verdicts} == {"pass"}, verdicts
