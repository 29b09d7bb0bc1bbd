"""Where in the user's own code or YAML an error is."""

import os
import traceback
from contextlib import suppress
from itertools import groupby
from pathlib import Path

import yaml

from trainkeel.base.errors import BadKey, RunError, UsageError, causes
from trainkeel.base.files import write_atomically
from trainkeel.base.secrecy import printable, scrub_bytes
from trainkeel.config.job import Job
from trainkeel.config.keys import lookup
from trainkeel.data.cache import cache_dir
from trainkeel.launch.jobs import by_key
from trainkeel.run.user_code import is_installed

LAST_WORD = ("debug", "hparams_search", "experiment", "local")  # these groups override the others


def short_traceback(error: BaseException, log_file: str | None) -> str:
    """Returns the user's own frames, with the others folded, and says where the whole of it is.

    With none of the user's, it is whole, or empty for an error that its message explains.
    """
    whole = "".join(traceback.format_exception(error))
    cause: BaseException | None = error
    while isinstance(cause, UsageError | RunError):  # as around a source's error
        cause = cause.__cause__
    frames = traceback.extract_tb(cause.__traceback__ if cause else None)
    if not any(map(_is_users, frames)):
        return printable(whole) if cause is error else ""
    if not log_file:  # a job that fails before it begins leaves the run folder as it was
        log_file = str(cache_dir() / "traceback.log")
        try:
            write_atomically(Path(log_file), scrub_bytes(whole.encode(errors="backslashreplace")))
        except OSError:
            return printable(whole)
    lines = [f"Traceback (most recent call last; all of it is in {log_file}):\n"]
    for is_users, group in groupby(frames, _is_users):
        some = list(group)
        folded = f"  [{len(some)} in trainkeel or a library]\n"
        lines += traceback.format_list(some) if is_users else [folded]
    return printable("".join([*lines, *traceback.format_exception_only(cause)]))


def _is_users(frame: traceback.FrameSummary) -> bool:
    return os.path.isfile(frame.filename) and not is_installed(frame.filename)


def where_set(error: BaseException, job: Job) -> str:
    """Returns a sentence that names the file of a bad key, or nothing."""
    key = next((cause.key for cause in causes(error) if isinstance(cause, BadKey)), "")
    group, _, inner = key.partition(".")
    setting = [job.files[g] for g in LAST_WORD if g in job.files and _sets(job.files[g], key)]
    if not (file := next(iter(setting), job.files.get(group))):
        return ""
    if key in by_key(job.command):
        return f" The command line sets {key}, on top of {file}."
    is_there = setting or _sets(file, inner) or _sets(file, key)
    return f" {key} is set in {file}." if is_there else f" {group} is configured by {file}."


def _sets(file: str, key: str) -> bool:
    with suppress(OSError, yaml.YAMLError):
        return lookup(yaml.safe_load(Path(file).read_bytes()), key, ...) is not ...
    return False
