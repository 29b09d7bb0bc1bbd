"""experiment=grpo, against plain loops with no cache and no padding."""

import pytest

from starter.rewards import right_number
from tests.harness import Run, needs_backend
from tests.samples.chat import write_lines
from trainkeel import UsageError
from trainkeel.base.faults import Fault
from trainkeel.data import DataSpec
from trainkeel.drill import run_drill
from trainkeel.task import Setup

pytest.importorskip("peft")

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from starter.data.prompts import Examples, prompts
from starter.torch.grpo import GRPO
from tests.samples.architectures import DECODERS, END, write_model

pytestmark = needs_backend("torch")
exhaustive = pytest.mark.exhaustive
RWKV = {"attention_hidden_size": 16}  # which takes no notice of a mask
ROWS = [{"prompt": "?" * (n % 3) + kind, "kind": kind} for n in range(3) for kind in ("A", "1")]


def reward(completion, record):
    """The share of three tokens that are of the prompt's kind: letters, or digits."""
    is_right = str.isdigit if record["kind"].isdigit() else str.isalpha
    return sum(is_right(c) for c in completion if c.isascii()) / 3


def recipe(folder):
    write_model(folder / "model", "llama", {"initializer_range": 0.05})
    train, held = (write_lines(folder / f"{n}.jsonl", ROWS[n:]) for n in (0, 1))
    return (
        *("experiment=grpo", "model=pretrained", f"model.name={folder}/model"),
        *(f"data.path={train}", f"data.eval_path={held}", "task.max_new_tokens=3"),
        f"task.reward._target_={__name__}.reward",
    )


@pytest.mark.slow
def test_the_reward_rises_and_a_resume_has_the_same_bits(tmp_path):
    job = *recipe(tmp_path), "task.beta=0.01", "task.group_size=16", "optimizer.lr=0.02"
    job += "train.steps=40", "train.batch_size=4", "train.log_every=5"
    whole, resumed = Run(tmp_path / "whole", *job), Run(tmp_path / "resumed", *job)
    whole.train()
    first, *_, last = whole.curve("train/reward").values()
    # A model that ignored its prompt could reach 0.5 at most.
    assert first < 0.25 and last > 0.55 and whole.result["metrics"]["eval/reward"] > 0.9

    resumed.train(fault=Fault("SIGTERM", "step", 7), code=75)
    resumed.train()
    resumed.assert_equals(whole)


def task_and_batch(folder, architecture, **keys):
    """The model's own settings would always sample the likeliest token, or else the end."""
    model = write_model(folder, architecture, (DECODERS | {"rwkv": RWKV})[architecture])
    model.generation_config.update(do_sample=True, min_p=1.0, sequence_bias=[[[END], 99.0]])
    data = prompts(write_lines(folder / "rows.jsonl", ROWS), str(folder), "prompts", None, 0)
    batch = {k: torch.tensor(v) for k, v in Examples.collate(list(data.train)).items()}
    spec = DataSpec({"inputs": (40,), "record": (None,)}, {}, data.num_classes)
    setup = Setup(spec, lambda: model, lambda params: torch.optim.SGD(params, 1.0), lambda _: 1.0)
    keys = {"group_size": 4, "max_new_tokens": 5, "temperature": 0.7, "beta": 0.0} | keys
    task = GRPO(setup, str(folder), keys.pop("reward", reward), **keys)
    return task, task.init(None), batch | {"mask": torch.tensor([1.0] * 5 + [0.0])}


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gemma2", "mixtral", "mamba", "rwkv"])
def test_padded_prompts_and_the_cache_change_no_token(architecture, tmp_path):
    texts, lengths = [], []
    task, state, batch = task_and_batch(
        tmp_path, architecture, reward=lambda text, _: texts.append(text) or 0
    )
    table = state["model"].get_input_embeddings()
    table.register_forward_hook(lambda _, args, __: lengths.append(args[0].shape[1]))
    task.eval_step(state["model"], batch)
    widths = (batch["inputs"] >= 0).sum(1).tolist()
    assert [n for n in lengths if n > 1] == (widths if architecture == "rwkv" else [max(widths)])

    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    for text, row in zip(texts, batch["inputs"].tolist(), strict=True):
        prompt, new = [token for token in row if token >= 0], []
        while len(new) < 5 and END not in new:
            new.append(model(torch.tensor([prompt + new])).logits[0, -1].argmax().item())
        assert text == task.tokenizer.decode(new, skip_special_tokens=True)


def test_the_update_is_the_policy_gradient_of_the_completions(tmp_path, monkeypatch):
    task, state, batch = task_and_batch(tmp_path, "llama", beta=0.3)
    start, model = (AutoModelForCausalLM.from_pretrained(tmp_path) for _ in range(2))
    for moved in (state["model"], model):
        moved.model.norm.weight.data *= 1.5
    sampled, generate = [], state["model"].generate

    def recording(**options):
        rows = generate(**options)
        rows[::3, -3] = END  # so that the lengths differ
        sampled.extend(rows[:, -5:].tolist())
        return rows

    monkeypatch.setattr(state["model"], "generate", recording)
    task.train_step(state, batch, None)
    assert len({tuple(tokens) for tokens in sampled}) > 20

    tokenizer, losses = AutoTokenizer.from_pretrained(tmp_path), []
    for number, row in enumerate(ROWS[:5]):
        turn = [{"role": "user", "content": row["prompt"]}]
        prompt = tokenizer.apply_chat_template(turn, add_generation_prompt=True)["input_ids"]
        group = [t[: [*t, END].index(END) + 1] for t in sampled[4 * number :][:4]]
        texts = tokenizer.batch_decode(group, skip_special_tokens=True)
        rewards = torch.tensor([reward(text, row) for text in texts])
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
        for tokens, advantage in zip(group, advantages, strict=True):
            outputs = (m(torch.tensor([prompt + tokens[:-1]])).logits[0] for m in (model, start))
            now, before = (
                (logits[-len(tokens) :] / 0.7).log_softmax(-1)[range(len(tokens)), tokens]
                for logits in outputs
            )
            losses.append(-advantage * now + 0.3 * ((before - now).exp() - (before - now) - 1))
    torch.cat(losses).mean().backward()
    for ours, plain in zip(state["model"].parameters(), model.parameters(), strict=True):
        torch.testing.assert_close(ours, plain - plain.grad, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("score", [None, float("nan"), "1"])
def test_a_reward_that_is_no_number_is_refused(score, tmp_path):
    task, state, batch = task_and_batch(tmp_path, "llama", reward=lambda *_: score)
    with pytest.raises(UsageError, match="Return a number"):
        task.eval_step(state["model"], batch)


def test_the_default_reward_compares_the_last_numbers():
    record = {"answer": "6 * 200 = 1200\n#### 1,200"}
    right, wrong = ["It is 1200.", "3 or $1,200.00", "5-1200"], ["", "1200 or 3", "-1200", "1200.5"]
    assert [right_number(text, record) for text in right + wrong] == [1] * 3 + [0] * 4
    with pytest.raises(UsageError, match=r"task\.reward\.field"):
        right_number("3", {"solution": 3})


@pytest.mark.slow
@exhaustive
@pytest.mark.parametrize("model", ["pretrained", "lora"])
def test_sharding_changes_no_sample(model, tmp_path):
    job = *recipe(tmp_path), f"model={model}", "cluster.processes=2", "task.beta=0.1"
    job += "train.steps=3", "train.log_every=1", "optimizer.lr=0.01"
    whole, sharded = Run(tmp_path / "a", *job), Run(tmp_path / "b", *job, "cluster.sharding=fsdp")
    whole.train(), sharded.train()
    assert sharded.curves == pytest.approx(whole.curves, abs=1e-4)


@pytest.mark.slow
@exhaustive
@pytest.mark.timeout(3600)
def test_it_passes_the_drill(tmp_path):
    verdicts = run_drill([*recipe(tmp_path), "task.beta=0.1"], folder=tmp_path, show=print)
    # An evaluation has no loss for that trial to compare.
    assert {v.status for v in verdicts if v.trial != "rows"} == {"pass"}, verdicts
