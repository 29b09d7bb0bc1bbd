"""logger=tensorboard: event files in the run's tensorboard/ folder.

They are made from TensorBoard's own messages and record writer. Its ready-made writers would
import TensorFlow wherever that is installed, and hold events in memory that a kill would lose.
"""

import io
import os
import struct
import textwrap
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from trainkeel.loggers import Logger, RunInfo
from trainkeel.loggers.media import Converter, bins, pixels
from trainkeel.stats import Histogram, Image, Text

__all__ = ["TensorBoardLogger"]

RECORD_HEADER = struct.Struct("<Q4x")  # the length, and its checksum
RECORD_FOOTER_BYTES = 4


class TensorBoardLogger(Logger):
    """Cuts its files back as metrics.jsonl is cut back, so that any reader finds one curve."""

    def start(self, run: RunInfo) -> None:
        from tensorboard.summary.writer.record_writer import RecordWriter

        folder = run.folder / "tensorboard"
        folder.mkdir(exist_ok=True)
        self._convert = Converter(_as_summary)
        self._step = -1  # the last that the files hold
        self._tags: set[str] = set()  # and what they hold of it
        kept = {key for step, row in run.earlier_rows() if step == run.step for key in row}
        for path in sorted(folder.glob("events.out.tfevents.*.trainkeel")):
            self._truncate(path, run.step, kept)

        path = folder / f"events.out.tfevents.{time.time():.6f}.trainkeel"  # read in name order
        self._records = RecordWriter(path.open("wb"))
        self._add(file_version="brain.Event:2")
        # This tells a TensorBoard that is already open to forget the later steps.
        self._add(step=run.step + 1, session_log={"status": "START"})
        for step, values in run.earlier_rows():
            if step >= self._step:
                self.write(step, values)
        self.write(run.step, {"config": Text(yaml.safe_dump(run.config, sort_keys=False))})

    def write(self, step: int, values: dict[str, Any]) -> None:
        written = self._tags if step == self._step else set()
        new = self._convert({key: value for key, value in values.items() if key not in written})
        if new:
            self._add(step=step, summary={"value": [{"tag": k, **v} for k, v in new.items()]})
            self._mark_written(step, set(new))

    def close(self, status: str) -> None:
        self._records.close()

    def _add(self, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self._records.write(Event(wall_time=time.time(), **fields).SerializeToString())
        self._records.flush()

    def _mark_written(self, step: int, tags: set[str]) -> None:
        self._tags = tags | self._tags if step == self._step else tags
        self._step = step

    def _truncate(self, path: Path, step: int, kept: set[str]) -> None:
        """Keeps the events before `step`, and those of it that have a metric in `kept`."""
        size = 0
        for event, end in _events(path):
            if tags := {value.tag for value in event.summary.value}:
                if event.step > step or (event.step == step and not tags & kept):
                    break
                self._mark_written(event.step, tags)
                size = end
        os.truncate(path, size) if size else path.unlink()


def _events(path: Path) -> Iterator[tuple[Any, int]]:
    """Each event and where it ends, up to the first that is torn."""
    from google.protobuf.message import DecodeError
    from tensorboard.compat.proto.event_pb2 import Event

    size = path.stat().st_size
    with path.open("rb") as file:
        while file.tell() + RECORD_HEADER.size <= size:
            (length,) = RECORD_HEADER.unpack(file.read(RECORD_HEADER.size))
            if file.tell() + length + RECORD_FOOTER_BYTES > size:
                return
            try:
                event = Event.FromString(file.read(length))
            except DecodeError:
                return
            yield event, file.seek(RECORD_FOOTER_BYTES, io.SEEK_CUR)


def _as_summary(value: Any) -> dict[str, Any]:
    """The fields of a Summary.Value message."""
    if isinstance(value, Image):
        import PIL.Image

        picture, png = PIL.Image.fromarray(pixels(value.value)), io.BytesIO()
        picture.save(png, "png")
        size = {"height": picture.height, "width": picture.width}
        return {"image": size | {"encoded_image_string": png.getvalue()}}
    if isinstance(value, Histogram):
        counts, edges = bins(value.value)
        whole = {"min": edges[0], "max": edges[-1], "num": counts.sum()}
        return {"histo": whole | {"bucket": counts.tolist(), "bucket_limit": edges[1:].tolist()}}
    if isinstance(value, Text):
        block = textwrap.indent(str(value.value), "    ")  # or it would be read as Markdown
        return {
            "tensor": {"dtype": "DT_STRING", "string_val": [block.encode(errors="replace")]},
            "metadata": {"plugin_data": {"plugin_name": "text"}},
        }
    return {"simple_value": float(value)}
