"""experiment=seq2seq, against a plain transformers loop."""

import pytest

from tests.harness import Run, needs_backend
from tests.samples.chat import write_lines
from trainkeel.drill import run_drill

pytest.importorskip("transformers")
torch = pytest.importorskip("torch")

from transformers import AutoModelForSeq2SeqLM, AutoTokenizer  # noqa: E402

from starter.torch.seq2seq import ChrF  # noqa: E402
from tests.samples.architectures import ENCODER_DECODERS, END, write_model  # noqa: E402

pytestmark = needs_backend("torch")
exhaustive = pytest.mark.exhaustive
STEPS, LR = 30, 0.02
COMPARED = 10  # the first steps, before Adam has made much of the rounding
TRAIN, HELD = (
    [{"prompt": f"{n**3}:{'ab'[n % 2]}", "completion": "ab"[n % 2] * (2 + n % 2)} for n in numbers]
    for numbers in (range(6), range(3, 14))
)
HELD[0]["completion"] = "never written"
SHARDED = "cluster.processes=2", "cluster.sharding=fsdp", "train.microbatches=2"


def recipe(folder, architecture="t5"):
    write_model(folder / "model", architecture, ENCODER_DECODERS[architecture], "Seq2SeqLM")
    train, held = write_lines(folder / "a.jsonl", TRAIN), write_lines(folder / "b.jsonl", HELD)
    files = f"model.name={folder}/model", f"data.path={train}", f"data.eval_path={held}"
    return "experiment=seq2seq", *files, "task.max_new_tokens=5"


def batch_of(tokenizer, rows):
    tokenizer.pad_token = "<|start|>"
    inputs = tokenizer([row["prompt"] for row in rows], padding=True, return_tensors="pt")
    labels = [torch.tensor([*tokenizer.encode(row["completion"]), END]) for row in rows]
    return {**inputs, "labels": torch.nn.utils.rnn.pad_sequence(labels, True, -100)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "beams", "more"),
    [
        ("t5", 1, ("train.microbatches=4",)),
        pytest.param("bart", 2, (), marks=exhaustive),
        pytest.param("t5", 1, SHARDED, marks=exhaustive, id="sharded"),
    ],
)
def test_it_trains_and_writes_as_a_plain_loop_at_any_batch_size(
    architecture, beams, more, tmp_path
):
    run = Run(
        tmp_path / "run",
        *(*recipe(tmp_path, architecture), *more, f"task.num_beams={beams}"),
        *(f"train.steps={STEPS}", "train.batch_size=6", "train.log_every=1", f"optimizer.lr={LR}"),
        *("schedule=constant", "schedule.warmup_steps=0", "evaluator.batch_size=8"),
    )
    run.train()
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "model")
    model = AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "model").train()
    optimizer, losses = torch.optim.AdamW(model.parameters(), LR, weight_decay=0), []
    for _ in range(COMPARED):
        loss = model(**batch_of(tokenizer, TRAIN)).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert list(run.curve("train/loss").values())[:COMPARED] == pytest.approx(losses, abs=2e-4)

    model, pairs = AutoModelForSeq2SeqLM.from_pretrained(run.dir / "exports/hf"), []
    for row in HELD:
        prompt = torch.tensor([tokenizer.encode(row["prompt"])])
        tokens = model.generate(prompt, max_new_tokens=5, num_beams=beams)[0]
        pairs.append((tokenizer.decode(tokens, skip_special_tokens=True), row["completion"]))
    expected = {
        "eval/loss": model(**batch_of(tokenizer, HELD)).loss.item(),
        "eval/exact_match": sum(ours == right for ours, right in pairs) / len(HELD),
        "eval/chrf": ChrF.of(pairs).compute(),
        "eval/examples": len(HELD),
    }
    assert 0 < expected["eval/exact_match"] < 1
    assert run.result["metrics"] == pytest.approx(expected, abs=1e-5)
    assert run.evaluated("evaluator.batch_size=3")["metrics"] == pytest.approx(expected, abs=1e-5)


def test_chrf_has_the_values_of_sacrebleu():
    pairs = [("the cat sat on a mat", "The cat sat on the mat."), ("", "Hallo")]
    pairs += [("grüße aus Köln", "ja"), ("1999-05-03", "1999-05-03")]
    assert ChrF.of(pairs[:1]).merge(ChrF.of(pairs[1:])).compute() == pytest.approx(64.294127)
    assert ChrF.of([("ab", "abc")]).compute() == pytest.approx(63.636364)
    assert ChrF.of([("abc", "xyz")]).compute() == ChrF.of([]).compute() == 0


@pytest.mark.slow
@exhaustive
@pytest.mark.timeout(3600)
def test_it_passes_the_drill(tmp_path):
    job = [*recipe(tmp_path), "+model.config.dropout_rate=0.1", "evaluator.batch_size=4"]
    verdicts = run_drill(job, folder=tmp_path, show=print)
    assert {verdict.status for verdict in verdicts} == {"pass"}, verdicts
