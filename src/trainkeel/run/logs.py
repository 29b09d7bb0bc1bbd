"""Everything goes to logs/rank<N>.log. The console gets ours and the user's, but no library's."""

import logging
import logging.handlers
import sys
from pathlib import Path
from typing import IO

from tqdm import tqdm

from trainkeel.base.secrecy import filter_output, printing_messages


class RankLog:
    def __init__(self, rank: int) -> None:
        filter_output()
        # Until the run begins, nothing may be written to its folder.
        self._early = logging.handlers.BufferingHandler(capacity=10_000)
        self._early.addFilter(_worth_keeping)
        logging.basicConfig(level=logging.INFO, handlers=[self._early, _Console(rank)], force=True)
        logging.getLogger("trainkeel").setLevel(logging.DEBUG)
        logging.captureWarnings(True)
        self._name = f"rank{rank}.log"

    def open(self, folder: Path) -> IO[str]:
        (folder / "logs").mkdir(parents=True, exist_ok=True)
        path = folder / "logs" / self._name
        stream = path.open("a", encoding="utf-8", errors="backslashreplace")
        file = self._file = logging.StreamHandler(stream)
        file.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
        file.addFilter(_worth_keeping)
        logging.root.removeHandler(self._early)
        logging.root.addHandler(file)
        for record in self._early.buffer:
            file.emit(record)
        return stream

    def close(self) -> None:
        logging.root.removeHandler(self._file)
        self._file.stream.close()


class _Console(logging.Handler):
    def __init__(self, rank: int) -> None:
        super().__init__(logging.WARNING if rank else logging.INFO)
        self._prefix = f"[rank {rank}] " if rank else ""
        self.addFilter(lambda record: not _from_library(record))

    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        stream = sys.stderr if warning else sys.stdout
        try:
            label = "Warning: " if warning else ""
            stream.flush()  # the user's unfinished line, which is filtered in full
            with printing_messages():
                tqdm.write(f"{self._prefix}{label}{record.getMessage()}", file=stream)
                stream.flush()
        except (OSError, ValueError):  # a closed terminal mustn't end the run
            pass


def _from_library(record: logging.LogRecord) -> bool:
    if record.name == "py.warnings":
        return "-packages" in record.getMessage().partition(":")[0]
    return not record.name.startswith("trainkeel") and "-packages" in record.pathname


def _worth_keeping(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.WARNING or not _from_library(record)
