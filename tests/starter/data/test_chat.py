"""`data=chat`: which tokens are learnt, long lines and bad lines."""

import json
from itertools import groupby

import pytest

pytest.importorskip("transformers")

from starter.data.chat import chat
from tests.harness import Run, backends
from tests.samples.chat import TEMPLATE, sums, talk, write_lines, write_tokenizer
from trainkeel import UsageError
from trainkeel.base.faults import Fault

ASKED = "<|start|>user\nHi<|end|>\n<|start|>assistant\n"


@pytest.fixture
def read(tmp_path):
    """Each training example as text, with what is learnt in square brackets."""

    def shown(rows, template=TEMPLATE, **keys):
        tokenizer = write_tokenizer(tmp_path / "tokenizer", template)
        path = write_lines(tmp_path / "a.jsonl", rows) if rows else str(tmp_path / "a.jsonl")
        source = chat(path, str(tmp_path / "tokenizer"), eval_fraction=0, **keys).train
        texts = []
        for example in map(source.__getitem__, range(len(source))):
            assert example["inputs"][1:].tolist() == example["targets"][:-1].tolist()
            tokens = [example["inputs"][0], *example["targets"]]
            texts.append("")
            for weight, run in groupby(
                zip([0, *example["weights"]], tokens, strict=True), lambda p: p[0]
            ):
                text = tokenizer.decode([int(token) for _, token in run], False)
                texts[-1] += f"[{text}]" if weight else text
        return texts

    return shown


def test_only_answers_are_learnt(read):
    unwanted, parts = talk("Hi", "No", "Hi", "Yo"), talk([{"type": "text", "text": "Hi"}], "Yo")
    unwanted["messages"][1]["weight"] = 0
    *asked, answer = unwanted["messages"]
    rows = [talk("Hi", "Ça va", "Hi", "Hi", "Bye"), unwanted, parts]
    rows += [{"prompt": asked, "completion": [answer]}, {"prompt": "Hi", "completion": "Yo"}]
    rows += [{"text": "Plain\u2028text", "messages": None}]
    second = f"{ASKED}No<|end|>\n{ASKED}[Yo<|end|>\n]"
    assert read(rows) == [
        f"{ASKED}[Ça va<|end|>\n]{ASKED}[Hi<|end|>\n]",
        *(second, f"{ASKED}[Yo<|end|>\n]") * 2,
        "P[lain\u2028text<|end|>]",
    ]


def test_without_a_template_and_with_ones_own(read, tmp_path):
    assert read([{"prompt": "2+2=", "completion": "4"}], None) == ["2+2=[4<|end|>]"]
    with pytest.raises(UsageError, match=r"line 1: .*data\.template_path"):
        read([talk("Hi", "Yo")], None)
    (tmp_path / "t.jinja").write_text("{% for m in messages %}{{ m.content }};{% endfor %}")
    assert read([talk("Hi", "Yo")], None, template_path=str(tmp_path / "t.jinja")) == ["Hi;[Yo;]"]
    only_last = "{% for m in messages %}{{ m.content }}{{ '!' if loop.last }}{% endfor %}"
    with pytest.raises(UsageError, match="rewrites earlier turns"):
        read([talk("Hi", "Yo")], only_last)


def test_lines_that_are_too_long(read, caplog):
    rows = [talk("Hi", "Y"), talk("Hi", "Yesterday"), talk("Hi" * 9, "Y")]
    whole = f"{ASKED}[Y<|end|>\n]"  # 24 tokens
    assert read(rows, seq_len=23) == [whole, f"{ASKED}[Yes]"]
    assert "2 of 3 lines" in caplog.text and "Cut short: 1. Left out: 1." in caplog.text
    assert read(rows, seq_len=23, too_long="drop") == [whole]
    with pytest.raises(UsageError, match=r"a\.jsonl, line 2\. The longest has 39 tokens"):
        read(rows, seq_len=23, too_long="refuse")
    with pytest.raises(UsageError, match=r"Raise data\.seq_len\."):
        read(rows, seq_len=5)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it(encoding, read, tmp_path):
    line = json.dumps(talk("Hi", "Ça"), ensure_ascii=False)
    (tmp_path / "a.jsonl").write_bytes(f"{line}\r\n\r\n{line}".encode(encoding))
    assert read(None) == [f"{ASKED}[Ça<|end|>\n]"] * 2


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ('{"messages": [', "isn't JSON"),
        ("[1]", "one object a line"),
        ({"question": "Hi", "answer": "Yo"}, "it has question, answer. Give it messages"),
        ({"prompt": "Hi"}, "it has prompt. Give it"),
        ({"messages": "Hi"}, "a list of messages"),
        ({"messages": [{"role": "gpt", "content": "Hi"}]}, "role is 'gpt'"),
        (talk("Hi", 4), "content is 4"),
        (talk("Hi"), "no answer"),
        (talk("Hi", "\ud83d"), "half of a character"),
    ],
)
def test_a_bad_line_is_named(row, message, read):
    with pytest.raises(UsageError, match=rf"a\.jsonl, line 3[:,] .*{message}"):
        read([talk("Hi", "Yo"), "", row])


def test_held_out_lines_are_never_trained_on(tmp_path):
    write_tokenizer(tmp_path)
    data = chat(write_lines(tmp_path / "a.jsonl", sums(20)), str(tmp_path), eval_fraction=0.25)
    train, held = ({s[n]["inputs"].tobytes() for n in range(len(s))} for s in data.sets.values())
    assert (len(train), len(held), len(train | held)) == (15, 5, 20)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("backend", backends())
def test_chat_mixed_with_text_resumes_exactly_on_two_ranks(backend, tmp_path):
    write_tokenizer(tmp_path)
    job = [f"backend={backend}", "task=language_model", "model=transformer", "model.width=16"]
    job += ["model.depth=1", "train.steps=8", "train.batch_size=4", "train.microbatches=2"]
    job += ["schedule.warmup_steps=1", "cluster.processes=2", "evaluator.batch_size=8"]
    job += ["data=mixture", "hooks=answers", f"hooks.answers.tokenizer={tmp_path}"]
    (text := tmp_path / "a.txt").write_text(
        "".join(f"{n} and 1 are {n + 1}.\n" for n in range(200))
    )
    for name, path in {"chat": write_lines(tmp_path / "a.jsonl", sums(40)), "text": text}.items():
        job += [f"+data@data.sources.{name}={name}", f"+data.sources.{name}.weight=1"]
        keys = {"path": path, "tokenizer": tmp_path, "seq_len": 70}
        job += [f"data.sources.{name}.{key}={value}" for key, value in keys.items()]
    whole, again = Run(tmp_path / "whole", *job), Run(tmp_path / "again", *job)
    assert "Answer: " in whole.train().output
    again.train("data.workers=1", code=75, fault=Fault("SIGTERM", "step", 3))
    again.train()
    again.assert_equals(whole)
    assert whole.result["metrics"]["eval/chat/examples"] == 4


def test_a_folder_is_split_by_its_files_names(tmp_path):
    write_tokenizer(tmp_path / "tokenizer", TEMPLATE)
    (folder := tmp_path / "chat").mkdir()
    for name, count in {"train": 5, "valid": 3, "test": 2}.items():
        write_lines(folder / f"{name}.jsonl", [talk("Hi", name)] * count)
    data = chat(str(folder), str(tmp_path / "tokenizer"))
    assert (len(data.train), len(data.eval), len(data.evals["test"])) == (5, 3, 2)
