"""Every shipped torch option on an accelerator that isn't there: see pretend_device.py."""

import importlib
import json
import multiprocessing
import os
import re
import signal
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
import yaml

from tests.harness import DEADLINE, ROOT, Run, needs
from tests.samples import classifiers
from tests.samples.chat import sums, write_lines
from tests.samples.tables import houses
from tests.updates.test_data_on_device import GRAPH, assert_close

pytestmark = [pytest.mark.rigs, needs("torch", "peft", "pyarrow")]

SHORT = (
    *("backend=torch", "train.steps=9", "train.epochs=null", "train.batch_size=4"),
    *("train.log_every=4", "evaluator.every=8", "evaluator.batch_size=4"),
    *("evaluator.max_examples=6", "++schedule.warmup_steps=0"),
)
BETWEEN_ROWS = 5, 6, 7
BF16 = "train.precision=bf16"
GPT = "model.depth=1 model.width=16 model.heads=2 data.seq_len=16"
CHAT = "data.path={0}/chat.jsonl data.tokenizer={0}/llama"
LLAMA = "model.name={0}/llama"
# Each is a command line, in which {0} is the folder of the files.
JOBS = {
    "digits": "experiment=digits hooks=[ema,plateau,spike] hooks.spike.every=4 "
    "evaluator.predictions=true train.clip_norm=1 train.microbatches=2",
    "held": "experiment=fashion_mlp data=digits train.data_on_device=true optimizer=sgd "
    "schedule=wsd evaluator=standard metric_writer=plain stats=local data_readiness=none",
    "graph": f"{' '.join(GRAPH)} model.dropout=0",  # its stand-in can't replay the device's draws
    "rng": "task._target_=tests.gpu.test_one_gpu.drawing",
    "slices": "model=cnn model.channels=[4] train.slices=2 train.verify_every=4 train.clip_norm=1 "
    "train.deterministic=true",
    "skip": "train.on_non_finite=skip",
    "cnn": f"experiment=fashion_cnn data=digits model.channels=[4] {BF16}",
    "regress": "task=regress data=table data.path={0}/houses.csv data.label=price "
    f"data.missing=fill {BF16}",
    "gan": f"experiment=gan {BF16}",
    "flow": f"experiment=flow model.channels=[4,4] task.samples=2 task.sample_steps=2 {BF16}",
    # timm isn't in the tests' environment, so two layers stand in for its network.
    "images": "experiment=image_classifier ~model._needs_ ~model.name data.path={0}/images "
    "data.size=4 model._target_=tests.samples.classifiers.body_and_head hooks.thaw.after=2",
    "text": f"experiment=text {GPT} {CHAT} data=chat data.pack=true data.seq_len=96 "
    "model.dropout=0.1 train.remat=true",
    "gpt": f"experiment=gpt {GPT} optimizer=muon hooks.samples.tokens=3",
    "gpt2": f"experiment=gpt2 {GPT} data.path={{0}}/tokens.npy data.vocab_size=50 "
    "model.num_classes=64",
    "finetune": "experiment=finetune model.name={0}/gpt2 data.path={0}/text.txt data.seq_len=16",
    "experts": f"experiment=finetune model.name={{0}}/mixtral data=chat {CHAT}",
    "lora": f"experiment=lora {LLAMA} {CHAT} hooks.answers.count=1 hooks.answers.tokens=2 {BF16}",
    "dpo": f"experiment=dpo {LLAMA} data.path={{0}}/pairs.jsonl {BF16}",
    "grpo": f"experiment=grpo {LLAMA} data.path={{0}}/questions.jsonl task.beta=0.1 "
    "task.max_new_tokens=2 task.group_size=2 "
    f"task.reward._target_={__name__}.reward {BF16}",
    "seq2seq": "experiment=seq2seq model.name={0}/t5 data.path={0}/dates.jsonl "
    f"task.max_new_tokens=2 {BF16}",
    "text_classifier": "experiment=text_classifier model.name={0}/bert "
    f"data.path={{0}}/reviews.csv {BF16}",
}
# These are only trained, since they add nothing to a resume.
ONCE = {
    "nans": "debug=nans",
    "overfit": "debug=overfit checkpointer=none",
    "profile": "debug=profile",
    "step": "debug=step",
    "unevaluated": "evaluator=none",
    "mnist1d": "experiment=mnist1d model=mnist1d/logistic data=digits data.path=null "
    "evaluator.final_sets=[]",
}
PREDICTED = {"regress": "houses.csv", "images": "photos", "text_classifier": "texts.csv"}
EXPORTS = dict.fromkeys(["finetune", "experts", "dpo", "grpo", "seq2seq", "text_classifier"], "hf")
EXPORTS["lora"] = "adapter"

# On CUDA the batch comes from pinned memory, with no wait. This line is for other accelerators.
SENDING = (
    "to_device.py: return map_arrays(lambda _, array: from_numpy(array).to(self._device), batch)"
)
# Every other line that waits for the device between two rows.
WAITS = {
    "skip": ["grad_hooks.py: if bad:"],  # the host decides whether to update
    # transformers looks for padding or packed documents, to choose its attention's mask.
    "finetune": [
        "transformers: warn_if_padding_and_no_attention_mask",
        "transformers: find_packed_sequence_indices",
    ],
    "lora": ["transformers: find_packed_sequence_indices"],
    "experts": ["transformers: _ignore_causal_mask_sdpa"],
    "dpo": ["transformers: _ignore_causal_mask_sdpa"],
    "seq2seq": ["transformers: _ignore_bidirectional_mask_sdpa"],
    "text_classifier": ["transformers: _ignore_bidirectional_mask_sdpa"],
    # It generates text, and scores that on the host.
    "grpo": [
        "generation.py: prompts = prompts[:, (prompts >= 0).any(0)]",
        "generation.py: rows = model.generate(",
        "generation.py: return [_until(stops, row) for row in rows[:, start:].tolist()]",
        "prompts.py: return [json.loads(bytes(b for b in row if b != IGNORED)) for row in "
        'batch["record"].tolist()]',
        "grpo.py: rewards = mask.new_tensor(list(map(self._score, texts, asked)))",
        'grpo.py: "length": Mean.of(mask.new_tensor(list(map(len, completions))), mask),',
        "grpo.py: starts = [[token for token in row if token != IGNORED] for row in "
        "prompts.tolist()]",
        "grpo.py: both = pad_sequence(rows, True, IGNORED).to(prompts.device)"
        ".unflatten(0, (-1, size))",
        "transformers: _ignore_causal_mask_sdpa",
    ],
}
# Options that no accelerator has a part in, or that choose something other than torch.
ON_THE_HOST = "backend", "data", "hparams_search", "hydra", "local", "logger"


def reward(completion, record):
    return sum(map(ord, completion)) % 3


def call(name, *args, **named):
    return getattr(importlib.import_module("tests.rigs.pretend_jobs"), name)(*args, **named)


def write_files(folder):
    from tests.samples.architectures import DECODERS, ENCODER_DECODERS, write_model

    for name in ("llama", "gpt2", "mixtral"):
        write_model(folder / name, name, DECODERS[name] | {"num_hidden_layers": 1})
    write_model(folder / "t5", "t5", ENCODER_DECODERS["t5"] | {"num_layers": 1}, "Seq2SeqLM")
    classifiers.tiny_distilbert(folder / "bert")
    classifiers.write_csv(folder / "reviews.csv", ["text", "label"], classifiers.reviews(60))
    classifiers.write_csv(folder / "texts.csv", ["text"], [["good food"], ["bad"]])
    classifiers.write_images(folder / "images", 30)
    classifiers.write_images(folder / "photos", 3, by_class=False)
    houses(60).to_csv(folder / "houses.csv", index=False)
    np.save(folder / "tokens.npy", np.arange(2000, dtype=np.uint16) % 50)
    (folder / "text.txt").write_text(" ".join(str(n**2) for n in range(400)))
    write_lines(folder / "chat.jsonl", sums(40))
    asked = [(f"{n**3}?", str(n)) for n in range(40)]
    write_lines(folder / "dates.jsonl", [{"prompt": q, "completion": a} for q, a in asked])
    write_lines(folder / "questions.jsonl", [{"prompt": q} for q, _ in asked])
    pairs = [{"prompt": q, "chosen": a, "rejected": "no"} for q, a in asked]
    write_lines(folder / "pairs.jsonl", pairs)


class Machine:
    """A process that has the device, and makes one job after another, to import torch once."""

    def __init__(self, folder):
        self.folder = folder
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._pid = self._pool.submit(os.getpid).result(DEADLINE)
        self._pool.submit(write_files, folder).result(DEADLINE)

    def __call__(self, name, *args, **named):
        return self._pool.submit(call, name, *args, **named).result(DEADLINE)

    def train(self, run, *more, stop=False):
        words = [word.format(self.folder) for line in run.overrides for word in line.split()]
        return self("train", *SHORT, *words, *more, f"run.dir={run.dir}", stop=stop)

    def close(self):
        with suppress(ProcessLookupError):
            os.kill(self._pid, signal.SIGKILL)  # it may be stuck
        self._pool.shutdown()


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    machine = Machine(tmp_path_factory.mktemp("files"))
    yield machine
    machine.close()


def between_rows(seen, kind):
    return {detail for step, detail in seen[kind] if step in BETWEEN_ROWS}


def shapes_for_cudnn(seen, operator):
    return {detail for _, detail in seen["cudnn"] if detail[0] == operator}


def test_the_device_is_as_strict_as_cuda(machine):
    for source, message in {
        "x + torch.ones(2)": "same device",
        "torch.stack([x.sum(), torch.ones(())])": "same device",
        "x.numpy()": "can't convert",
        "x.clone().normal_(generator=torch.Generator())": "generator on the device",
    }.items():
        with pytest.raises((RuntimeError, TypeError), match=message):
            machine("evaluate_source", source)
    for source in ("x.tolist()", "bool(x.sum())", "x[x > 0].shape", "x.new_tensor(1).shape"):
        assert machine("evaluate_source", source)[1] == 1, source
    assert machine("evaluate_source", "(x * torch.tensor(2)).device") == ("pretend:0", 0)
    types = "(x @ x).dtype, torch.layer_norm(x @ x, [2]).dtype, (x @ x).sum().dtype"
    assert machine("evaluate_source", types)[0] == "(torch.bfloat16, torch.float32, torch.float32)"


@pytest.mark.parametrize("name", JOBS)
def test_a_job_trains_with_no_wait_resumes_exactly_and_is_evaluated(name, machine, tmp_path):
    whole, cut = (Run(tmp_path / title, JOBS[name]) for title in ("whole", "cut"))
    seen = machine.train(whole)
    waits, types = (between_rows(seen, kind) for kind in ("wait", "dtype"))
    assert waits == {SENDING, *WAITS.get(name, ())}
    if BF16 in JOBS[name] or name == "gpt2":  # CUDA's autocast leaves a loss's softmax as it comes
        assert {dtype for kernel, dtype in types if kernel != "_log_softmax"} == {"bfloat16"}
        assert ("_log_softmax", "bfloat16") not in types
    if name == "gpt2":  # a norm gives float32 on CUDA, which mustn't reach the residual stream
        norms = {dtype for kernel, dtype in between_rows(seen, "autocast") if "norm" in kernel}
        assert norms == {"bfloat16"}
    assert not shapes_for_cudnn(seen, "attention")

    exact = "train.deterministic=true"
    machine.train(cut, exact, stop=True)
    assert cut.result["status"] == "preempted"
    machine.train(cut, exact)
    assert cut.attempts[-1]["from_step"] == 6
    cut.assert_equals(whole)
    if name in EXPORTS:
        assert list((cut.dir / "exports" / EXPORTS[name]).glob("*.safetensors"))

    output = tmp_path / "scores.json"
    assert machine("command", "eval", f"run.dir={cut.dir}", f"output={output}")["dtype"]
    scores = json.loads(output.read_text())["metrics"]
    expected = {key: value for key, value in whole.result["metrics"].items() if "ema/" not in key}
    assert expected and expected.items() <= scores.items()
    if name in PREDICTED:
        paths = f"input={machine.folder / PREDICTED[name]}", f"output={tmp_path}/new.csv"
        assert machine("command", "predict", f"run.dir={cut.dir}", *paths)["dtype"]
        assert "prediction" in (tmp_path / "new.csv").read_text()


@pytest.mark.parametrize("name", ONCE)
def test_a_short_job_trains(name, machine, tmp_path):
    run = Run(tmp_path / "run", ONCE[name])
    assert machine.train(run)["dtype"] and run.result["status"] == "finished"


@pytest.mark.parametrize("name", ["images", "finetune"])
def test_a_job_trains_as_on_the_cpu(name, machine, tmp_path):
    run, on_cpu = (Run(tmp_path / title, JOBS[name], "optimizer=sgd") for title in "ab")
    assert machine.train(run)["dtype"] and not machine.train(on_cpu, "cluster.device=cpu")["dtype"]
    assert_close(run, on_cpu)


def test_cudnn_prepares_for_few_shapes_however_many_a_source_has(machine, tmp_path):
    jobs = "tests.rigs.pretend_jobs"
    source = [f"data.{part}._target_={jobs}.Sounds" for part in ("train", "eval")]
    run = Run(tmp_path / "run", "data=custom", "data.num_classes=2", *source, BF16)
    seen = machine.train(run, f"model._target_={jobs}.Listener", "train.steps=30")
    assert not shapes_for_cudnn(seen, "attention")
    assert 1 < len(shapes_for_cudnn(seen, "convolution")) <= 8


def options_of(line):
    """Returns the (group, option) pairs that a job's command line comes to."""

    def defaults(file):
        entries = yaml.safe_load((ROOT / "conf" / file).read_text())["defaults"]
        pairs = (pair for entry in entries if isinstance(entry, dict) for pair in entry.items())
        return {group.removeprefix("override /"): option for group, option in pairs}

    given = dict(word.split("=", 1) for word in line.split() if "=" in word)
    chosen = defaults("train.yaml") | defaults("backend/torch.yaml")
    chosen |= defaults(f"experiment/{given['experiment']}.yaml") if "experiment" in given else {}
    pairs = (chosen | given).items()
    return {(group, name) for group, value in pairs for name in re.findall(r"[\w/]+", str(value))}


def test_every_shipped_option_for_torch_is_in_a_job():
    covered = set().union(*map(options_of, [*JOBS.values(), *ONCE.values()]))
    shipped = {
        tuple(path.relative_to(ROOT / "conf").as_posix().removesuffix(".yaml").split("/", 1))
        for path in ROOT.glob("conf/*/**/*.yaml")
        if not re.search(r"(_framework_|/backend): (jax|kauldron)", path.read_text())
    }
    shipped = {(group, name) for group, name in shipped if group not in ON_THE_HOST}
    assert ("task", "grpo") in shipped
    assert not shipped - covered, "Add these to a line of JOBS."
