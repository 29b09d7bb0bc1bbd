"""Reading back what each tracker's library wrote, as {(step, key): value}."""

import csv
import json
import struct

BLOCK = 32768


def once_each(pairs):
    pairs = list(pairs)
    assert len(dict(pairs)) == len(pairs), "a (step, key) is doubled"
    return dict(pairs)


def numbers(rows, step="step"):
    return once_each(
        ((row[step], key), value)
        for row in rows
        for key, value in row.items()
        if key != step and not key.startswith("_") and isinstance(value, int | float)
    )


def csv_numbers(folder):
    with (folder / "metrics.csv").open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file, strict=True))
    assert all(None not in (*row, *row.values()) for row in rows), "a row has another width"
    assert len({row["step"] for row in rows}) == len(rows)
    return numbers({k: json.loads(v) for k, v in row.items() if v} for row in rows)


def tensorboard_values(folder):
    """Every value in the files, with no purging. The checksums are TensorBoard's to verify."""
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.tensorflow_stub import errors, pywrap_tensorflow

    for path in sorted((folder / "tensorboard").iterdir()):
        reader = pywrap_tensorflow.PyRecordReader_New(str(path))
        while True:
            try:
                reader.GetNext()
            except errors.OutOfRangeError:
                break
            event = Event.FromString(reader.record())
            yield from (((event.step, value.tag), value) for value in event.summary.value)


def tensorboard_numbers(folder):
    values = once_each(tensorboard_values(folder))
    return {key: v.simple_value for key, v in values.items() if v.HasField("simple_value")}


def wandb_records(folder):
    """A .wandb file is a LevelDB log: 7 bytes of header, then records in pieces within blocks."""
    from wandb.proto.wandb_internal_pb2 import Record

    (path,) = folder.glob("*.wandb")
    content, at, pieces = path.read_bytes(), 7, b""
    while at + 7 <= len(content):
        if BLOCK - at % BLOCK < 7:
            at += BLOCK - at % BLOCK
            continue
        _, length, kind = struct.unpack_from("<IHB", content, at)
        pieces += content[at + 7 : at + 7 + length]
        at += 7 + length
        if kind in (1, 4) and at <= len(content):  # whole, or the last piece
            yield Record.FromString(pieces)
            pieces = b""


def wandb_rows(folder):
    return [
        {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in row.item}
        for row in (r.history for r in wandb_records(folder) if r.HasField("history"))
    ]


def wandb_numbers(rows):
    plain = ({k: v for k, v in row.items() if not k.startswith("parameters")} for row in rows)
    return numbers(plain, step="_step")
