"""data=preferences, prompts and seq2seq."""

import pytest

from tests.harness import needs
from tests.samples.chat import TEMPLATE, talk, write_lines, write_tokenizer
from trainkeel import UsageError

pytestmark = needs("transformers")


@pytest.fixture
def read(tmp_path):
    from starter.data.prompts import prompts

    write_tokenizer(tmp_path / "tokenizer")
    return lambda form, rows, **keys: prompts(
        write_lines(tmp_path / "rows.jsonl", rows), str(tmp_path / "tokenizer"), form, **keys
    )


def pair(chosen, rejected):
    return {"chosen": chosen["messages"], "rejected": rejected["messages"]}


def test_a_prompt_with_several_pairs_is_held_out_whole(read):
    rows = [{"prompt": f"{n % 10}", "chosen": f"{n}", "rejected": "no"} for n in range(30)]
    data = read("preferences", rows, eval_fraction=0.2)
    train, held = (
        {int(source.origin(n).split()[-1]) % 10 for n in range(len(source))}
        for source in (data.train, data.eval)
    )
    assert (len(data.train), len(data.eval)) == (24, 6) and not train & held


def test_whole_conversations_are_compared_from_where_they_part(read, tmp_path):
    decode = write_tokenizer(tmp_path / "other").decode
    chosen, rejected = talk("1", "2", "3", "4", "5", "6"), talk("1", "2", "3", "7")
    row = pair(chosen, rejected) | chosen | {"prompt": "1"}
    (example,) = read("preferences", [row], eval_fraction=0).train
    learnt = [example[key][example[key] >= 0].tolist() for key in ("labels", "rejected_labels")]
    assert [decode(tokens).split() for tokens in learnt] == [["4", "6"], ["7"]]


@pytest.mark.parametrize("template", [TEMPLATE, None])
def test_a_prompt_may_come_with_its_answer_but_loses_no_other_field(template, read, tmp_path):
    write_tokenizer(tmp_path / "tokenizer", template)
    row = {"prompt": "Sum?", "answer": "4", "context": "2 and 2"}
    with pytest.raises(UsageError, match="context would be left out"):
        read("prompts", [row])
    with pytest.raises(UsageError, match="names no field"):
        read("prompts", [row], fields={"context": None, "rules": "system"})
    assert len(read("prompts", [row], fields={"context": None}, eval_fraction=0).train) == 1


def test_an_encoder_decoder_is_not_taught_to_write_the_unknown_token(read, tmp_path, caplog):
    from transformers import T5Tokenizer

    vocabulary = [(token, 0.0) for token in ("<pad>", "</s>", "<unk>", "▁", "a")]
    T5Tokenizer(vocab=vocabulary, extra_ids=0).save_pretrained(tmp_path / "tokenizer")
    rows = [{"prompt": "a", "completion": text} for text in ("{a}", "a", "aa")]
    read("seq2seq", rows, eval_fraction=0)
    assert "1 of 3 completions" in caplog.text
    with pytest.raises(UsageError, match=r"into <unk>, as at .*line 1"):
        read("seq2seq", rows[:1], eval_fraction=0)


def test_the_reward_gets_the_record_as_the_file_has_it(read):
    from starter.data.prompts import records

    rows = [{"question": "Größe?", "answer": [1, {"a": None}]}, {"question": "2", "answer": "二"}]
    source = read("prompts", rows, fields={"question": "prompt"}, eval_fraction=0).train
    assert records(source.collate(list(source))) == rows


def test_what_is_too_long_is_left_out_but_an_encoders_prompt_is_cut(read, caplog):
    rows = [{"prompt": "a" * 9, "completion": "b"}, {"prompt": "a", "completion": "b" * 9}]
    (example,) = read("seq2seq", rows, seq_len=8, eval_fraction=0).train
    assert (len(example["inputs"]), len(example["labels"])) == (8, 2)
    assert "line 1 is" in caplog.text and "line 2 is. They are left out" in caplog.text


@pytest.mark.parametrize(
    ("form", "row", "message"),
    [
        ("preferences", {"prompt": "a", "chosen": "b"}, "line 1: .* prompt and rejected"),
        ("preferences", pair(talk("a", "b"), talk("c", "d")), "answers to one prompt"),
        ("preferences", pair(talk("a", "b"), talk("a", "d")) | {"prompt": "?"}, "prompt would be"),
        ("prompts", talk("a", "b"), "line 1: its prompt ends with an answer"),
        ("prompts", {"prompt": "a" * 600}, "Raise data.seq_len"),
        ("seq2seq", {"prompt": "a", "summary": "b"}, "no text as completion"),
        ("seq2seq", {"prompt": "a", "completion": "b", "context": "c"}, "context would be left"),
        ("seq2seq", {"prompt": "", "completion": "b"}, "no tokens"),
        ("seq2seq", "", "is empty"),
    ],
)
def test_a_bad_line_is_refused(read, form, row, message):
    with pytest.raises(UsageError, match=message):
        read(form, [row])
