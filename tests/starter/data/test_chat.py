"""`data=chat`: the forms of a file, which tokens are learnt, bad records, and packing."""

import datetime
import importlib.util
import json
from collections import Counter
from itertools import groupby
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("transformers")

from starter.data.chat import chat
from starter.data.conversations import Template, load_tokenizer
from starter.data.messages import rename_fields
from tests.harness import Run, backends, needs
from tests.samples.chat import TEMPLATE, sums, talk, write_lines, write_tokenizer
from trainkeel import UsageError
from trainkeel.base.faults import Fault

ASKED = "<|start|>user\nHi<|end|>\n<|start|>assistant\n"
CALLS = TEMPLATE.replace(
    "{{ m.content }}",
    "{{ m.reasoning_content }}{{ m.content }}{% for c in m.tool_calls or [] %}"
    "{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}",
)
LAST_THINKS = TEMPLATE.replace(
    "{{ m.content }}", "{{ '<think>' if loop.last and m.role == 'assistant' }}{{ m.content }}"
)
TOOLS = [{"type": "function", "function": {"name": "tide"}}]


def calling(*arguments, **keys):
    calls = [{"type": "function", "function": {"name": "tide", "arguments": a}} for a in arguments]
    answer = {"role": "assistant", "tool_calls": calls} | keys
    return {"messages": [{"role": "user", "content": "Hi"}, answer]}


@pytest.fixture
def read(tmp_path):
    """Each training example as text, with what is learnt in square brackets."""

    def shown(rows, template=TEMPLATE, name="a.jsonl", **keys):
        tokenizer = write_tokenizer(tmp_path / "tokenizer", template)
        path = write_lines(tmp_path / name, rows) if rows else str(tmp_path / name)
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


def test_other_trainers_marks_leave_an_answer_out(read):
    rows = []
    for mark in {"train": False}, {"loss": False}, {"loss_mask": 0}, {"masked": True}:
        rows.append(talk("Hi", "No", "Hi", "Yo"))
        rows[-1]["messages"][1] |= mark
        rows[-1]["messages"][3] |= {key: not value for key, value in mark.items()}
    assert read(rows) == [f"{ASKED}No<|end|>\n{ASKED}[Yo<|end|>\n]"] * 4


def test_without_a_template_and_with_ones_own(read, tmp_path):
    assert read([{"prompt": "2+2=", "completion": "4"}], None) == ["2+2=[4<|end|>]"]
    with pytest.raises(UsageError, match=r"line 1: .*data\.template_path"):
        read([talk("Hi", "Yo")], None)
    (tmp_path / "t.jinja").write_text("{% for m in messages %}{{ m.content }};{% endfor %}")
    assert read([talk("Hi", "Yo")], None, template_path=str(tmp_path / "t.jinja")) == ["Hi;[Yo;]"]
    assert read([{"instruction": "Add", "output": "4"}], None) == ["Add\n\n[4<|end|>]"]


TURNS = "{% for m in messages %}{{ m.role[0] }}:BODY{% endfor %}"
PLAIN = TURNS.replace("BODY", "{{ m.content }};")


@pytest.mark.parametrize(
    ("template", "examples"),
    [
        (  # an end token after the whole conversation, like Phi-3's
            PLAIN + "{{ 'a:' if add_generation_prompt else eos_token }}",
            ["u:1;a:[2;]u:3;a:[4;<|end|>]"],
        ),
        (  # a prompt that opens what the answer lacks, like DeepSeek-R1's
            PLAIN + "{{ 'a:2 + ' if add_generation_prompt }}",
            ["u:1;a:[2;]u:3;a:[4;]"],
        ),
        (  # only the last answer keeps its reasoning, like Qwen3's
            TURNS.replace("BODY", "{{ '?' if loop.last and m.role != 'user' }}{{ m.content }};")
            + "{{ 'a:' if add_generation_prompt }}",
            ["u:1;a:[?2;]", "u:1;a:2;u:3;a:[?4;]"],
        ),
        (  # a preamble only while the user spoke last, like Mistral's system message
            "{{ 'Now ' if messages[-1].role == 'user' }}" + PLAIN,
            ["Now u:1;[a:2;]u:3;[a:4;]"],
        ),
        (  # a prompt after every conversation
            TURNS.replace("BODY", "{{ m.content }}<|end|>") + "a:",
            ["u:1<|end|>a:[2<|end|>]u:3<|end|>a:[4<|end|>]"],
        ),
        (  # no end to a turn, like GLM's
            TURNS.replace("BODY", "{{ m.content }}") + "{{ 'a:' if add_generation_prompt }}",
            ["u:1a:[2<|end|>]", "u:1a:2u:3a:[4<|end|>]"],
        ),
        (
            "{% for m in messages %}{{ m.content }}{{ '!' if loop.last }}{% endfor %}",
            ["1[2!]", "123[4!]"],
        ),
    ],
)
def test_each_answer_is_learnt_once_after_its_own_prompt(template, examples, read):
    assert read([talk("1", "2", "3", "4")], template) == examples


@needs("trl")
def test_trls_templates_train_on_one_answer_and_on_two(tmp_path):
    folder = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
    files = sorted(folder.glob("*.jinja"))
    assert len(files) > 100
    write_tokenizer(tmp_path)
    tokenizer = load_tokenizer("data.tokenizer", str(tmp_path))
    tokenizer.bos_token = "<|start|>"
    for file in files:
        tokenizer.chat_template = file.read_text(encoding="utf-8")
        for texts in ["Where?", "<b>Here."], ["Where?", "Here.", "When?", "At six."]:
            examples = Template(tokenizer).encode(talk(*texts))
            whole = tokenizer.decode(examples[-1][0])
            learnt = "".join(tokenizer.decode(np.array(t)[w].tolist()) for t, w in examples)
            assert all(text in whole for text in texts), file.name
            assert [learnt.count(text) for text in texts] == [0, 1] * (len(texts) // 2), file.name


def test_a_part_that_the_template_drops_is_refused(read):
    first_only = CALLS.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]")
    no_text = CALLS.replace("{{ m.content }}", "{{ m.content if not m.tool_calls }}")
    no_thoughts = TEMPLATE.replace("m.content", "m.content.split('</think>')[-1]")
    no_system = TEMPLATE.replace("in messages", "in messages if m.role != 'system'")
    no_name = CALLS.replace("{{ c.function.name }}", "")
    assert read([calling({"day": 1})], no_name) == [f'{ASKED}[{{"day": 1}}<|end|>\n]']
    for template, row, part in [
        (no_name, calling({"day": 1}) | {"tools": TOOLS * 2}, "the tool call tide"),
        (first_only, calling({"day": 1}, {"day": 1}), "the tool call tide"),
        (no_text, calling({"port": "Hull"}, content="Hull"), "the text"),
        (no_thoughts, talk("Hi", "<think>Hm</think>Yo"), "the reasoning"),
        (no_system, talk("Hi", "Yo") | {"system": "Be brief"}, "message 1, whose role is system"),
    ]:
        with pytest.raises(UsageError, match=f"line 1: the chat template doesn't print {part}"):
            read([row], template)


def test_every_spelling_of_a_tool_call_gives_the_same_tokens(read):
    call = {"name": "tide", "arguments": {"port": "Å"}}
    shared = [
        {"from": "human", "value": "Hi"},
        {"from": "function_call", "value": json.dumps(call)},
    ]
    rows = [calling({"port": "Å"}), calling('{"port":"\\u00c5"}'), {"conversations": shared}]
    rows += [calling(function_call=call)]
    for key in "parameters", "args", "input":
        rows += [calling(tool_calls=[{"name": "tide", key: {"port": "Å"}}])]
    expected = [f'{ASKED}[tide{{"port": "Å"}}<|end|>\n]'] * 7
    own = TEMPLATE.replace("m.content", "m.function_calls or m.content")
    assert read([calling(content="", function_calls="tide()")], own) == [
        f"{ASKED}[tide()<|end|>\n]"
    ]
    assert read(rows, CALLS) == expected
    assert read(rows, CALLS.replace("arguments | tojson", "arguments + ''")) == expected


@pytest.mark.parametrize(
    "name", ["a.jsonl", "a.json", pytest.param("a.parquet", marks=needs("pyarrow"))]
)
def test_the_usual_forms_load_as_they_are(name, read, tmp_path):
    shared = [{"from": "human", "value": "Hi\n\nA"}, {"from": "gpt", "value": "Yo"}]
    rows = [
        {"instruction": "Hi", "input": "A", "output": "Yo"},
        {"instruction": "Hi", "context": "A", "response": "Yo", "category": "open"},
        {"conversations": shared, "id": 7},
        talk("Hi\n\nA", "Yo") | {"prompt": "Hi\n\nA"},
        {"instruction": "Hi", "input": "", "output": "Yo", "system": "Sh", "history": [["1", "2"]]},
        calling({"port": "Hull"}),
        calling({"day": 3}, reasoning_content="Hm"),
    ]
    if name == "a.parquet":
        import pyarrow.parquet

        table = pyarrow.Table.from_struct_array(pyarrow.array(rows))
        pyarrow.parquet.write_table(table, tmp_path / name)
    elif name == "a.json":
        (tmp_path / name).write_text(json.dumps(rows, indent=2))
    before = "<|start|>system\nSh<|end|>\n" + ASKED.replace("Hi", "1") + "2<|end|>\n"
    assert read(rows if name == "a.jsonl" else None, CALLS, name) == [
        *[ASKED.replace("Hi", "Hi\n\nA") + "[Yo<|end|>\n]"] * 4,
        f"{before}{ASKED}[Yo<|end|>\n]",
        f'{ASKED}[tide{{"port": "Hull"}}<|end|>\n]',
        f'{ASKED}[Hmtide{{"day": 3}}<|end|>\n]',
    ]


def test_fields_names_the_parts_of_other_forms(read):
    row, expected = {"question": "Hi", "answer": 4, "context": "A"}, [f"{ASKED}[4<|end|>\n]"]
    fields = {"question": "prompt", "answer": "completion", "context": None}
    assert read([row], fields=fields) == expected
    assert (
        read([row], fields={"prompt": "question", "completion": "answer", "context": None})
        == expected
    )
    assert "Hi\n\nA<|end|>" in read([row], fields=fields | {"context": "prompt"})[0]
    with pytest.raises(UsageError, match=r"data\.fields\.rules=system names no field"):
        read([row], fields=fields | {"rules": "system"})
    with pytest.raises(UsageError, match="it has prompt as well as question"):
        read([row | {"prompt": "Hey"}], fields=fields)


def test_a_pair_of_answers_and_a_prompt_alone(tmp_path):
    write_tokenizer(tmp_path)
    template = Template.load(str(tmp_path), None, {}, None)
    decode = template.tokenizer.decode
    for good in "Yo", talk("Hi", "Yo")["messages"], talk("Hi", "Yo")["messages"][1:]:
        row = {"q": "Hi", "good": good, "rejected": "No"}
        row = rename_fields(row, {"q": "prompt", "good": "chosen"})
        (tokens, learnt), _ = template.encode_pair(row)
        assert [decode(np.array(tokens)[own]) for own in (~learnt, learnt)] == [
            ASKED,
            "Yo<|end|>\n",
        ]
        assert decode(template.encode_prompt(row)) == ASKED


def test_one_start_token_and_one_end_token(tmp_path):
    from tokenizers.processors import TemplateProcessing

    core = write_tokenizer(tmp_path, None)
    start, end = specials = "<|start|>", "<|end|>"
    numbers = [(token, core.token_to_id(token)) for token in specials]
    core.post_processor = TemplateProcessing(f"{start} $A {end}", special_tokens=numbers)
    core.save(str(tmp_path / "tokenizer.json"))
    tokenizer = load_tokenizer("data.tokenizer", str(tmp_path))
    tokenizer.bos_token = start
    pair = {"prompt": f"{start}Q", "completion": f"A{end}"}
    joined = "{{ bos_token }}{{ messages | map(attribute='content') | join }}"
    for template, row in [(None, {"text": f"{start}QA{end}"}), (None, pair), (joined, pair)]:
        tokenizer.chat_template = template
        [(tokens, _)] = Template(tokenizer).encode(row)
        assert tokenizer.decode(tokens) == f"{start}QA{end}"


def test_a_template_that_prints_the_date_keeps_the_runs_first_day(read, tmp_path):
    dated = "{% if strftime_now is defined %}{{ strftime_now('%-d %b %Y') }}{% endif %}" + TEMPLATE
    days = [datetime.date.today().isoformat()]
    write_tokenizer(tmp_path, dated)
    path = write_lines(tmp_path / "a.jsonl", [talk("Hi", "Yo")])
    stored = chat(path, str(tmp_path), eval_fraction=0).derived
    assert stored["date"] in [*days, datetime.date.today().isoformat()]
    for key in "previous", "derived":
        [text] = read(None, dated, **{key: stored | {"date": "2024-02-03"}})
        assert text == f"3 Feb 2024{ASKED}[Yo<|end|>\n]"


def test_lines_that_are_too_long(read, caplog):
    rows = [talk("Hi", "Y"), talk("Hi", "Yesterday"), talk("Hi" * 9, "Y")]
    whole = f"{ASKED}[Y<|end|>\n]"  # 24 tokens
    assert read(rows, seq_len=23) == [whole, f"{ASKED}[Yes]"]
    assert "2 of 3 examples" in caplog.text and "Cut short: 1. Left out: 1." in caplog.text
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
        ({"messages": [{"role": "ship", "content": "Hi"}]}, "role is 'ship'"),
        (calling("{port"), "arguments that are a JSON object"),
        (calling({"port": "Hull"}), "doesn't print the tool call tide .* data.template_path"),
        (calling(content="Yo", thinking="Hm"), "doesn't print the reasoning"),
        (calling(content="", function_calls="tide()"), "print the function_calls of message 2"),
        (talk("Hi", "Yo") | {"Complex_CoT": "Hm"}, "field Complex_CoT would be left out"),
        ({"prompt": "Hi", "completion": "No", "label": False}, "marks a bad answer"),
        (calling(content="Yo", weight=0.5), "Make it 0 or 1"),
        (talk("Hi", "Yo") | {"tools": TOOLS}, "doesn't print the tool tide"),
        (talk("Hi", "Yo") | {"context": "At sea"}, r"\+data.fields.context=null"),
        ({"text": "Hi", "system": "Be brief"}, "field system would be left out"),
        (talk("Hi", 4), "content is 4"),
        (talk("Hi"), "no answer"),
        (talk("Hi", "\ud83d"), "half of a character"),
    ],
)
def test_a_bad_line_is_named(row, message, read):
    with pytest.raises(UsageError, match=rf"a\.jsonl, line 3[:,] .*{message}"):
        read([talk("Hi", "Yo"), "", row])


def test_the_examples_of_one_conversation_are_held_out_together(tmp_path):
    decode = write_tokenizer(tmp_path, LAST_THINKS).decode
    path = write_lines(tmp_path / "a.jsonl", [talk(f"{n}?", "A", "Q", "B") for n in range(20)])
    data = chat(path, str(tmp_path), eval_fraction=0.25)
    train, held = (
        Counter(decode(source[n]["inputs"].tolist()).partition("?")[0] for n in range(len(source)))
        for source in data.sets.values()
    )
    assert (len(train), len(held), len(train | held)) == (15, 5, 20)
    assert {*train.values(), *held.values()} == {2}


def test_packed_rows_hold_each_conversation_once_and_whole(tmp_path):
    write_tokenizer(tmp_path)
    path = write_lines(tmp_path / "a.jsonl", [*sums(200), talk("Hi", "Yo" * 200)])
    apart, packed = (chat(path, str(tmp_path), seq_len=256, pack=pack) for pack in (False, True))
    keys = "inputs", "targets", "weights"
    for name, source in packed.sets.items():
        found = []
        for row in map(source.__getitem__, range(len(source))):
            assert {len(array) for array in row.values()} == {256} and row["positions"][0] == 0
            for own in np.split(np.arange(256), np.flatnonzero(row["positions"] == 0)[1:]):
                assert row["positions"][own].tolist() == list(range(len(own)))
                if row["weights"][own].any():
                    found.append([row[key][own].tolist() for key in keys])
        examples = map(apart.sets[name].__getitem__, range(len(apart.sets[name])))
        assert sorted(found) == sorted(
            [example[key].tolist() for key in keys] for example in examples
        )
    assert apart.train.lengths().sum() > 0.85 * 256 * len(packed.train)


def test_a_run_of_an_earlier_release_finds_the_data_unchanged(tmp_path):
    """The figures are those that the release of format 2 recorded for this file."""
    write_tokenizer(tmp_path)
    rows = [*sums(20), {"prompt": "Hi", "completion": "Yo"}, {"text": "Plain text"}]
    data = chat(write_lines(tmp_path / "a.jsonl", rows), str(tmp_path), seq_len=40)
    assert [source.fingerprint() for source in data.sets.values()] == [
        "5ada11bf4bf6a7b5912b69993506d069",
        "da8cfee2240595ffb890e20208f58f22",
    ]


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
    (folder / "dataset_info.json").write_text('{"splits": 3}')
    data = chat(str(folder), str(tmp_path / "tokenizer"))
    assert (len(data.train), len(data.eval), len(data.evals["test"])) == (5, 3, 2)
