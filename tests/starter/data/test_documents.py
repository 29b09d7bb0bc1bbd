"""Documents for `data=text`, the files that hold them, and the masks that keep them apart."""

import gzip
import json
import random
import tracemalloc

import numpy as np
import pytest

from starter.data.mixture import mixture
from starter.data.records import read_records
from starter.data.tokens import tokens
from tests.harness import needs
from tests.samples.chat import write_lines, write_tokenizer
from trainkeel import UsageError
from trainkeel.data.readers import decoding
from trainkeel.data.readers.text import text

TEXTS = ["Ça va?", "", 'Two\n"lines"', None, "x"]
RECORDS = [{"id": number, "body": body} for number, body in enumerate(TEXTS)]


def whole(source):
    """Returns the first input, and then every target that counts."""
    batch = source.__getitems__(range(len(source)))
    return [batch["inputs"][0, 0], *batch["targets"][batch["weights"] > 0].tolist()]


def write_records(path, records):
    if path.suffix == ".parquet":
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
    elif path.suffix == ".jsonl":
        write_lines(path, records)
    else:
        content = json.dumps(records, indent=1).encode()
        path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return str(path)


@pytest.mark.parametrize(
    "name", ["a.jsonl", "a.json", "a.json.gz", pytest.param("a.parquet", marks=needs("pyarrow"))]
)
def test_each_document_is_followed_by_an_end_token(name, tmp_path):
    path = write_records(tmp_path / name, RECORDS)
    data = text(path, eval_fraction=0, column="body", seq_len=5)
    assert bytes(whole(data.train)) == 'Ça va?\0Two\n"lines"\0x\0'.encode()
    with pytest.raises(UsageError, match=r"(line|record) 1: it has no field text, but id, body"):
        text(path)
    with pytest.raises(UsageError, match="its id is 0"):
        text(path, column="id")


def test_a_folder_may_hold_text_and_notes_beside_its_records(tmp_path):
    (folder := tmp_path / "corpus").mkdir()
    path = write_records(folder / "a.jsonl", [{"text": "one"}])
    for name, content in {"b.txt": "two " * 9, "README.md": "no", "info.json": "{}"}.items():
        (folder / name).write_text(content)
    assert bytes(whole(text(str(folder), eval_fraction=0).train)) == b"one\0" + b"two " * 9 + b"\0"
    assert bytes(whole(text(path, eval_fraction=0, column=None).train)) == b'{"text": "one"}\n'


@needs("transformers")
def test_a_document_has_one_start_token_and_one_end_token(tmp_path):
    from tokenizers.processors import TemplateProcessing

    core = write_tokenizer(folder := tmp_path / "tokenizer")
    start = [("<|start|>", core.token_to_id("<|start|>"))]
    core.post_processor = TemplateProcessing("<|start|> $A", special_tokens=start)
    core.enable_truncation(2)  # as many are saved
    core.save(str(folder / "tokenizer.json"))
    config = json.loads((file := folder / "tokenizer_config.json").read_text())
    file.write_text(json.dumps(config | {"bos_token": "<|start|>"}))
    path = write_records(tmp_path / "a.jsonl", [{"text": "one"}, {"text": "<|start|>two<|end|>"}])
    data = text(path, eval_fraction=0, tokenizer=str(folder))
    assert core.decode(whole(data.train), False) == "<|start|>one<|end|><|start|>two<|end|>"


@pytest.mark.parametrize("piece", [1, 7, 64])
def test_json_in_pieces_is_what_the_library_reads_whole(piece, tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "PIECE", piece)
    rng, path = random.Random(piece), tmp_path / "a.json"
    values = ['], {"a": [', "é\\\n😀" * 9, -1.5e-7, None, True, [[], {"b": [1, 2]}], ""]
    records = [{f"k{n}": rng.choice(values) for n in range(rng.randrange(5))} for _ in range(60)]
    array = json.dumps(records, indent=1)
    for content in array, json.dumps(records), "\n".join(map(json.dumps, records)):
        path.write_text(content)
        assert [record for _, record in read_records(path, "utf-8")] == records
    for broken in array[:-2], array[: len(array) // 2], array.replace('"k3":', "k3:"):
        path.write_text(broken)
        with pytest.raises(json.JSONDecodeError) as expected:
            json.loads(broken)
        with pytest.raises(UsageError, match=f"line {expected.value.lineno}, isn't JSON"):
            list(read_records(path, "utf-8"))


@pytest.mark.parametrize(
    "name", ["a.jsonl", "a.json", pytest.param("a.parquet", marks=needs("pyarrow"))]
)
def test_a_file_is_never_in_memory_whole(name, tmp_path):
    path = tmp_path / name
    write_records(path, [{"text": f"{number:8}" * 500} for number in range(2000)])
    tracemalloc.start()
    try:
        size = sum(len(record["text"]) for _, record in read_records(path, "utf-8"))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert size == 8_000_000 and peak < size / 8


def test_masks_restart_the_positions_at_each_document(tmp_path):
    path = write_records(tmp_path / "a.jsonl", [{"text": body} for body in ("ab", "cdef", "g")])
    np.save(shard := tmp_path / "a.npy", np.frombuffer(b"ab\0cdef\0g\0", np.uint8))
    keys = {"eval_fraction": 0, "seq_len": 5, "mask_documents": True}
    for data in text(path, **keys), tokens(str(shard), end_token=0, **keys):
        first, second = data.train[0], data.train[1]
        assert first["positions"].tolist() == [0, 1, 2, 0, 1]
        assert first["weights"].tolist() == [1, 1, 0, 1, 1]
        assert second["positions"][:4].tolist() == [0, 1, 2, 0]
        assert second["weights"].tolist() == [1, 1, 0, 1, 0]
    assert "positions" not in text(path, eval_fraction=0).train[0]
    with pytest.raises(UsageError, match=r"data\.end_token"):
        tokens(str(shard), **keys)


def test_in_a_mixture_every_row_has_positions_if_any_has(tmp_path):
    path = write_records(tmp_path / "a.jsonl", [{"text": "ab"}] * 2)
    node = {"_target_": "trainkeel.data.readers.text.text", "path": path, "weight": 1}
    node |= {"eval_fraction": 0, "seq_len": 5}
    train = mixture({"plain": node, "masked": node | {"mask_documents": True}}).train
    assert [train[n]["positions"].tolist() for n in (0, 1)] == [[0, 1, 2, 3, 4], [0, 1, 2, 0, 1]]
