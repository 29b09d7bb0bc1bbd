import gzip
import math

import numpy as np
import pytest

from tests.data.readers.released import STORY
from tests.harness import Run, backends, needs
from trainkeel import UsageError
from trainkeel.data.readers import decoding
from trainkeel.data.readers.text import text
from trainkeel.data.reading import read


def tokens(source):
    """The first input, and then every target that counts."""
    batch = read(source, list(range(len(source))))
    assert (batch["inputs"][:, 1:] == batch["targets"][:, :-1]).all()
    return [batch["inputs"][0, 0], *batch["targets"][batch["weights"] > 0].tolist()]


def written(path, content):
    path.write_bytes(content)
    return str(path)


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_every_encoding_and_line_end_gives_the_same_bytes(encoding, end, tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "PIECE", 7)
    path = written(tmp_path / "a.txt", STORY.replace("\n", end).encode(encoding))
    assert bytes(tokens(text(path, eval_fraction=0).train)) == STORY.encode()


@pytest.mark.parametrize("seq_len", [1, 7, 83, 5000])
def test_each_token_counts_once_and_the_end_is_held_out(seq_len, tmp_path):
    content = STORY.encode()
    data = text(written(tmp_path / "a.txt", content), eval_fraction=0.25, seq_len=seq_len)
    held = bytes(tokens(data.eval))
    assert bytes(tokens(data.train)) + held == content and len(held) == round(len(content) / 4)


def test_a_folder_is_read_in_order_without_stray_files(tmp_path):
    (tmp_path / "b").mkdir()
    for name, content in {"b/c.md": b"three", "a.txt": b"one\ntwo", ".DS_Store": b"\0\1"}.items():
        written(tmp_path / name, content)
    written(tmp_path / "d.txt.gz", gzip.compress(b"four"))
    assert bytes(tokens(text(str(tmp_path), eval_fraction=0).train)) == b"one\ntwo\nthree\nfour"
    data = text(str(tmp_path), eval_path=[str(tmp_path / "b"), str(tmp_path / "b/../a.txt")])
    assert bytes(tokens(data.train)) == b"four"
    assert bytes(tokens(data.eval)) == b"three\none\ntwo"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "has no text"),
        (b"fine\n\x89PNG\0\0\0", "If it is text"),
        (STORY.encode() * 999 + "é".encode("cp1252"), "data.encoding"),
        (STORY.encode() + "é ".encode("cp1252") + STORY.encode(), "data.encoding"),
        ("cut short".encode("utf-16")[:-1], "truncated"),
    ],
    ids=["empty", "binary", "damaged", "joined", "cut short"],
)
def test_what_is_not_plainly_text_is_named_and_not_cached(content, message, tmp_path, cache):
    with pytest.raises(UsageError, match=rf"a\.txt.*{message}"):
        text(written(tmp_path / "a.txt", content))
    assert not list(cache.glob("tokens/[!.]*"))


@pytest.mark.parametrize("words", ["„groß“", "«\xa0café\xa0»", "“CAFÉ…” é", "Win £100 now"])
def test_windows_text_that_is_partly_utf8_by_chance_is_read(words, tmp_path):
    path = written(tmp_path / "a.txt", words.encode("cp1252"))
    assert bytes(tokens(text(path, eval_fraction=0).train)) == words.encode()


@pytest.mark.parametrize(
    ("words", "encoding"),
    [
        ("Счастливые семьи похожи.", "cp1251"),
        ("1.5;2.25;Москва\n3.5;4.75;Казань", "cp1251"),
        ("Όλες ευτυχισμένες οικογένειες", "cp1253"),
        ("幸福的家庭都是相似的", "gbk"),
        ("Všechny šťastné rodiny jsou si podobné, každá nešťastná je při tom jiná.", "cp1250"),
    ],
)
def test_another_code_page_is_refused_until_named_and_then_stored(words, encoding, tmp_path):
    path = written(tmp_path / "a.txt", words.encode(encoding))
    with pytest.raises(UsageError, match=r"data\.encoding"):
        text(path)
    stored = text(path, eval_fraction=0, encoding=encoding).derived
    for saved_as in (encoding, "utf-8"):
        written(tmp_path / "a.txt", words.encode(saved_as))
        for keys in ({"previous": stored}, {"encoding": encoding}):
            assert bytes(tokens(text(path, eval_fraction=0, **keys).train)) == words.encode()


def table_of(words):
    rows = (f"{i * 0.37:.2f};{word};{i % 2}\r\n" for i, word in enumerate(words.split() * 9))
    return "x;kind;label\r\n" + "".join(rows)


@pytest.mark.parametrize(
    ("encoding", "tables"),
    [
        ("cp1250", "nízká střední, červená modrá, Brno Děčín, Dvořák Novák"),
        ("cp1250", "Kraków Wrocław, mały duży, kobieta mężczyzna, śląskie"),
        ("cp1254", "erkek kadın, düşük yüksek"),  # noqa: RUF001
    ],
)
def test_a_few_words_of_another_latin_code_page_are_refused(encoding, tables, tmp_path):
    written(western := tmp_path / "a.csv", table_of("café").encode("cp1252"))
    decoding.encodings([western], None, learnt := {})  # an earlier file doesn't vouch for the next
    for words in tables.split(","):
        written(path := tmp_path / "b.csv", table_of(words).encode(encoding))
        with pytest.raises(UsageError, match=r"data\.encoding"):
            decoding.encodings([path], None, learnt)


def test_a_few_western_words_are_read(tmp_path):
    tables = (
        "München Größe, élève où forêt, cœur naïf Noël sûr, año ¿qué? 1º, São não ações, m² cm³"
    )
    tables += ", città più lunedì, København Tromsø Næstved, £100 20°C µg ½, Þórður Hafnarfjörður"
    for words in tables.split(","):
        written(path := tmp_path / "a.csv", table_of(words).encode("cp1252"))
        (name,) = decoding.encodings([path], None, {})
        assert path.read_bytes().decode(name) == table_of(words)


def test_tokens_are_made_once_for_each_content(tmp_path, caplog):
    caplog.set_level("INFO")
    path = written(tmp_path / "a.txt", STORY.encode())
    first = text(path).train.fingerprint()
    assert text(path).train.fingerprint() == first and caplog.text.count("Making tokens") == 1
    written(tmp_path / "a.txt", STORY.upper().encode())
    assert text(path).train.fingerprint() != first


@needs("tokenizers")
def test_a_tokenizer_gives_in_pieces_what_it_gives_whole(tmp_path, monkeypatch):
    import tokenizers

    monkeypatch.setattr(decoding, "PIECE", 11)
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([STORY], vocab_size=330, show_progress=False)
    whole = tokenizer.encode(STORY).ids
    tokenizer.enable_truncation(2)  # as many are saved
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    path = written(tmp_path / "a.txt", STORY.encode())
    data = text(path, eval_fraction=0, tokenizer=str(tmp_path))
    assert tokens(data.train) == whole and max(whole) > 255
    assert data.num_classes == tokenizer.get_vocab_size()
    with pytest.raises(UsageError, match="another tokenizer"):
        text(path, derived=data.derived)
    with pytest.raises(UsageError, match=r"tokenizer\.json"):
        text(path, tokenizer=path)


@pytest.mark.slow
@pytest.mark.exhaustive
@needs("transformers")
def test_gpt2s_tokens_are_those_of_transformers(tmp_path):
    from transformers import AutoTokenizer

    name, content = "distilbert/distilgpt2", bytes(tokens(text(eval_fraction=0).train))
    data = text(written(tmp_path / "a.txt", content), eval_fraction=0, tokenizer=name)
    assert tokens(data.train) == AutoTokenizer.from_pretrained(name)(content.decode())["input_ids"]


def test_the_default_needs_no_files():
    data = text()
    assert (
        data.num_classes == 256
        and len(data.train) > 1000
        and b"exception" in bytes(tokens(data.eval)).lower()
    )
    assert np.isclose(len(data.eval) / len(data.train), 1 / 9, atol=0.01)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("backend", backends())
def test_a_language_model_learns_a_file(backend, tmp_path):
    path = written(tmp_path / "a.txt", STORY.encode("utf-16"))
    small = ("model.width=16", "model.depth=1", "data.seq_len=16", "schedule.warmup_steps=0")
    run = Run(
        tmp_path / "run", "experiment=text", f"backend={backend}", f"data.path={path}", *small
    )
    run.train("train.steps=60", "optimizer.lr=0.01")
    assert run.result["metrics"]["eval/loss"] < math.log(len(set(STORY.encode())))
