"""Models from transformers train, evaluate and export as in a plain loop on their own loss."""

import json
from functools import partial

import numpy as np
import pytest

from tests.harness import Run, needs_backend
from tests.samples.chat import sums, write_lines, write_tokenizer
from tests.samples.classifiers import reviews, write_csv
from trainkeel import UsageError
from trainkeel.data import DataSpec
from trainkeel.task import Setup

transformers = pytest.importorskip("transformers")

import tokenizers  # noqa: E402
import torch  # noqa: E402
from transformers import AutoModelForCausalLM, AutoTokenizer  # noqa: E402

from starter.shapes import in_order_of  # noqa: E402
from starter.torch.language_model import LanguageModel  # noqa: E402
from starter.torch.pretrained import causal_lm  # noqa: E402
from tests.samples.architectures import (  # noqa: E402
    CLASSIFIERS,
    DECODERS,
    END,
    ROUTER,
    START,
    TEMPLATE,
    batch_of,
    write_model,
)

pytestmark = [pytest.mark.slow, needs_backend("torch")]
ROWS, LR = 5, 0.1
MIXING = "bloom", "mamba", "mamba2", "bamba", "roberta"  # packed documents
THREE_STEPS = (
    *("train.steps=3", f"train.batch_size={ROWS}", "train.log_every=1", "train.clip_norm=null"),
    *("optimizer=sgd", f"optimizer.lr={LR}", "optimizer.momentum=0", "optimizer.weight_decay=0"),
    *(
        "schedule=constant",
        "schedule.warmup_steps=0",
        "checkpointer=none",
        "evaluator.batch_size=3",
    ),
)
close = partial(pytest.approx, abs=5e-5)


def sample(names, *chosen):
    return [pytest.param(n, marks=() if n in chosen else pytest.mark.exhaustive) for n in names]


def plain_loop(model, loss):
    optimizer, losses = torch.optim.SGD(model.parameters(), LR), []
    for _ in range(3):
        optimizer.zero_grad()
        (value := loss()).backward()
        optimizer.step()
        losses.append(value.item())
    model.eval().requires_grad_(False)
    return losses


def check_losses(run, losses, held_out):
    assert list(run.curve("train/loss").values()) == close(losses)
    assert run.result["metrics"]["eval/loss"] == close(held_out)
    assert run.evaluated("evaluator.batch_size=1")["metrics"]["eval/loss"] == close(held_out)


def chat_job(folder):
    train, held = (write_lines(folder / f"{n}.jsonl", sums(ROWS, n)) for n in (0, 50))
    data = "data=chat", f"data.path={train}", f"data.eval_path={held}", "data.seq_len=128"
    return "experiment=finetune", f"model.name={folder}/base", *data, *THREE_STEPS


def cross_entropy(logits, labels):
    return torch.nn.functional.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:]).item()


@pytest.mark.parametrize(
    ("name", "more"),
    [
        *(pytest.param(*p.values, (), marks=p.marks) for p in sample(DECODERS, "mixtral")),
        ("gemma2", ("+model.config={attn_implementation:eager,attn_logit_softcapping:0.1}",)),
        pytest.param(
            "llama", ("cluster.processes=2", "cluster.sharding=fsdp"), marks=pytest.mark.exhaustive
        ),
        pytest.param("mixtral", ("train.remat=true",), marks=pytest.mark.exhaustive),
    ],
)
def test_a_decoder(name, more, tmp_path):
    model = write_model(tmp_path / "base", name, DECODERS[name])
    if "softcapping" in str(more):  # which only eager attention applies
        model = AutoModelForCausalLM.from_pretrained(
            tmp_path / "base", attn_implementation="eager", attn_logit_softcapping=0.1
        ).train()
    # transformers loads a temperature without do_sample, and refuses to save it.
    (tmp_path / "base/generation_config.json").write_text('{"temperature": 0.5}')
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "base")
    batch, held = (batch_of(tokenizer, sums(ROWS, start)) for start in (0, 50))
    losses = plain_loop(model, lambda: model(**batch).loss)
    run = Run(tmp_path / "run", *chat_job(tmp_path), *more)
    run.train()
    logits = model(**held).logits
    check_losses(run, losses, cross_entropy(logits, held["labels"]))
    for folder in "hf", "best_hf":
        exported = AutoModelForCausalLM.from_pretrained(run.dir / "exports" / folder)
        torch.testing.assert_close(exported(**held).logits, logits, atol=2e-4, rtol=0)
    mask = torch.tensor([[0, 1, 1, 1, 1], [1, 1, 1, 1, 1]])
    rows = exported.generate(7 * mask, attention_mask=mask, min_new_tokens=4, max_new_tokens=4)
    assert rows.shape == (2, 9)


@pytest.mark.parametrize("name", sample(CLASSIFIERS, "xlnet"))
def test_a_classifier_keeps_its_labels_order_and_ignores_padding(name, tmp_path):
    names, base = ["LIKED", "=disliked"], tmp_path / "base"
    keys = CLASSIFIERS[name] | {"id2label": dict(enumerate(names))}
    model = write_model(base, name, keys, "SequenceClassification")
    core = write_tokenizer(base)
    last = "<|end|>:2" if name == "xlnet" else "<|end|>"
    core.post_processor = tokenizers.processors.TemplateProcessing(
        f"$A {last}", special_tokens=[("<|end|>", END)]
    )
    fields = ["input_ids", "attention_mask", *["token_type_ids"] * (name == "xlnet")]
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|end|>", model_input_names=fields
    )
    tokenizer.save_pretrained(base)
    train, held = (list(reviews(ROWS, seed)) for seed in (0, 1))

    def outputs(rows):  # one at a time, so with no padding
        for text, label in rows:
            labels = torch.tensor([int(label != "liked")])
            yield model(**tokenizer(text, return_tensors="pt"), labels=labels)

    losses = plain_loop(model, lambda: sum(output.loss for output in outputs(train)) / ROWS)
    run = Run(
        tmp_path / "run",
        *("experiment=text_classifier", f"model.name={base}", *THREE_STEPS, "train.epochs=null"),
        f"data.path={write_csv(tmp_path / 'a.csv', ['text', 'label'], train)}",
        f"data.eval_path={write_csv(tmp_path / 'b.csv', ['text', 'label'], held)}",
        *("data.test_fraction=0", "evaluator.final_sets=[]"),
    )
    assert ("one text at a time" in run.train().output) == (name == "fnet")
    check_losses(run, losses, np.mean([output.loss for output in outputs(held)]))

    folder, texts = run.dir / "exports/hf", [text for text, _ in held]
    exported = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    assert exported.config.id2label == {0: "liked", 1: "=disliked"}
    texts = texts[:1] if name == "fnet" else texts
    batch = AutoTokenizer.from_pretrained(folder)(
        texts, padding=name != "fnet", return_tensors="pt"
    )
    expected = torch.cat([output.logits for output in outputs(held)])[: len(texts)]
    torch.testing.assert_close(exported(**batch).logits, expected, atol=2e-4, rtol=0)


def test_classes_take_the_places_that_a_head_has_for_them():
    assert in_order_of({"0": "SPAM", "1": "ham"}, ["ham", "spam"]) == ["spam", "ham"]
    assert in_order_of({0: "spam", 1: "ham", 2: "x"}, ["a", "b", "ham"]) == ["a", "ham", "b"]
    assert in_order_of({0: "b", 1: "a"}, ["a", "b", "c"]) == ["a", "b", "c"]


def test_a_llama_is_pretrained_from_yaml_and_exported_with_the_template_that_it_saw(tmp_path):
    write_tokenizer(tmp_path / "base")  # whose end token isn't the one that ends a turn below
    template = TEMPLATE.replace("<|start|>", "#").replace("<|end|>", "<|start|>")
    (tmp_path / "own.jinja").write_text(template)
    sizes = "hidden_size:16,intermediate_size:16,num_hidden_layers:1,num_attention_heads:2"
    run = Run(
        tmp_path / "run",
        *(*chat_job(tmp_path), f"data.template_path={tmp_path}/own.jinja", "model.dtype=bfloat16"),
        *("model.from_scratch=true", f"+model.config={{model_type:llama,{sizes}}}"),
    )
    run.train()
    model = AutoModelForCausalLM.from_pretrained(run.dir / "exports/hf")
    tokenizer = AutoTokenizer.from_pretrained(run.dir / "exports/hf")
    assert (model.dtype, model.lm_head.weight.shape) == (torch.bfloat16, (258, 16))
    assert tokenizer.chat_template == template
    assert len({file.stat().st_mode for file in (run.dir / "exports/hf").iterdir()}) == 1
    assert model.generation_config.eos_token_id == [END, START]
    loss = model(**batch_of(tokenizer, sums(ROWS, 50))).loss.item()
    assert run.result["metrics"]["eval/loss"] == pytest.approx(loss, abs=1e-3)


def built(model, *more_keys):
    """Returns the task, once it has tried the model."""
    shapes = dict.fromkeys(["inputs", "targets", *more_keys], (16,))
    task = LanguageModel(Setup(DataSpec(shapes, {}, 258), lambda: model, None, None))
    assert task.setup.model() is model and all(module.training for module in model.modules())
    return task


@pytest.mark.parametrize(
    ("name", "keys", "problem"),
    [
        ("bert", {"initializer_range": 0.002}, "depends on later tokens"),
        ("bert", {"is_decoder": True}, None),
        ("llama", {"is_causal": False}, "depends on later tokens"),
        ("bart", CLASSIFIERS["bart"], "experiment=seq2seq"),
        ("bart", CLASSIFIERS["bart"] | {"is_encoder_decoder": False}, None),
        ("mixtral", DECODERS["mixtral"] | {"router_aux_loss_coef": 0.001}, None),
        ("llama", {"vocab_size": 150_000, "initializer_range": 1.0}, None),
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_only_a_causal_model_is_taken(name, keys, problem, dtype, tmp_path):
    write_model(tmp_path, name, keys, "Seq2SeqLM" if "seq2seq" in str(problem) else "CausalLM")
    model = causal_lm(str(tmp_path), dtype=dtype)
    assert not model.use_kernels
    if problem:
        with pytest.raises(UsageError, match=problem):
            built(model)
    else:
        assert built(model).adds_to_loss == (name == "mixtral")


def documents(packed):
    """Three of them, in two rows or in three."""
    lengths, tokens = [7, 9, 4], torch.arange(1, 70, 3).split([8, 10, 5])
    examples = [
        {"inputs": t[:-1], "targets": t[1:], "weights": torch.arange(n) / 2}
        | ({"positions": torch.arange(n)} if packed else {})
        for t, n in zip(tokens, lengths, strict=True)
    ]
    if packed:
        examples[:2] = [{k: torch.cat([e[k] for e in examples[:2]]) for k in examples[0]}]
    pad = partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)
    return {k: pad([e[k] for e in examples]) for k in examples[0]} | {
        "mask": torch.ones(len(examples))
    }


@pytest.mark.parametrize("name", [*DECODERS, "roberta"])
def test_packed_documents_have_the_loss_that_they_have_alone_or_are_refused(name, tmp_path):
    model = write_model(tmp_path, name, DECODERS.get(name, {"is_decoder": True}))
    with torch.no_grad():
        task = built(model)
        alone, packed = (task.loss(model, documents(p))["loss"].compute() for p in (False, True))
    assert (abs(alone - packed) > 1e-5) == (name in MIXING)
    if name in MIXING:
        with pytest.raises(UsageError, match="can't keep the documents"):
            built(model, "positions")
    else:
        stats = built(model, "positions").loss(model, documents(True))
        extra = stats["aux_loss"].compute().item() if "aux_loss" in stats else 0
        assert stats["loss"].compute().item() - extra == close(alone.item())
        assert (extra > 0.1) == (ROUTER.items() <= DECODERS[name].items())


def test_rows_that_are_padding_reach_no_router(tmp_path):
    model, batch = write_model(tmp_path, "mixtral", DECODERS["mixtral"]), documents(False)
    task = built(model)
    whole = task.loss(model, {key: rows[:2] for key, rows in batch.items()})["loss"]
    padded = task.loss(model, batch | {"mask": torch.tensor([1.0, 1, 0])})["loss"]
    assert padded.compute().item() == close(whole.compute().item())
    task.loss(model, batch | {"mask": torch.zeros(3)})["loss"].total.backward()
    assert not any(param.grad.any() for param in model.parameters())


def test_changes_to_the_config_take_effect(tmp_path):
    saved = write_model(tmp_path, "gemma2", {"vocab_size": 320})
    changes = {"num_hidden_layers": 3, "rope_parameters": {"rope_theta": 50.0}}
    changes |= {"attn_implementation": "eager"}
    model = causal_lm(str(tmp_path), (8,), 258, config=changes, from_scratch=True)
    assert len(model.model.layers) == 3 and model.config._attn_implementation == "eager"
    assert model.config.rope_parameters == {"rope_type": "default", "rope_theta": 50}
    assert model.lm_head.weight.shape == saved.lm_head.weight.shape
    assert not torch.equal(model.lm_head.weight, saved.lm_head.weight)
    assert causal_lm(str(tmp_path), (8,), 100, from_scratch=True).config.vocab_size == 100
    model = causal_lm(str(tmp_path), (8,), 258, config={"num_hidden_layers": 1})
    assert len(model.model.layers) == 1 and torch.equal(model.lm_head.weight, saved.lm_head.weight)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"config": {"hiden_size": 8}}, "Unknown key model.config.hiden_size.*hidden_size"),
        ({"config": {"hidden_size": "wide"}}, "Change model.config.*hidden_size"),
        ({"config": {"intermediate_size": 8}}, "set model.from_scratch=true"),
        ({"config": {"num_hidden_layers": 3}}, r"lacks 9 .* model\.layers\.2"),
        ({"config": {"model_type": "llama"}}, "model.from_scratch=true"),
        ({"name": "./gone"}, "a folder that save_pretrained wrote"),
        ({"input_shape": (5000,)}, "Lower data.seq_len"),
        ({"num_classes": 321}, "Check data.tokenizer"),
        ({"num_classes": 256}, "has 258. Set data.tokenizer"),
    ],
)
def test_a_model_that_does_not_fit_is_refused(keys, message, tmp_path):
    write_model(tmp_path, "llama", {"vocab_size": 320})
    with pytest.raises(UsageError, match=message):
        causal_lm(**{"name": str(tmp_path)} | keys)


def test_code_in_a_models_folder_is_never_run(tmp_path):
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UsageError, match="custom code"):
        causal_lm(str(tmp_path))
