"""The job that makes a run's steps again, for `trainkeel replay` and `trainkeel diff`."""

from pathlib import Path
from typing import Any

from trainkeel.base.errors import UsageError
from trainkeel.config import paths
from trainkeel.config.job import Job
from trainkeel.run.route import find_route


def replay_job(run: Path, scratch: Path, since: int, until: int, **request: Any) -> Job:
    """It starts at step `since` or before, and ends at `until`. The rest of the request is:

    `step`, to examine on the way; `debug`, to stop just before it; `failed_here`, if the run did;
    and `output`, a JSON file for the findings.
    """
    config = find_route(run, until, since).segments[-1].config
    if config["backend"].get("config"):
        raise UsageError("A Kauldron config file's steps can't be made again. Only a task's can.")
    config = paths.after_a_move(config)
    config["run"] |= {"dir": str(scratch), "remote": None}
    config["train"]["time_limit"] = None
    config["cluster"]["restarts"] = 0
    request = {"step": None, "debug": False, "failed_here": False, "output": None} | request
    if request["debug"]:  # a debugger needs the terminal, and can't step through compiled code
        config["cluster"] |= {"processes": 1, "shard_size": None}
        config["train"]["compile"] = False
    request |= {"run": str(run), "since": since, "until": until}
    return Job("replay", config, ["trainkeel", "replay"], named_dir=False, request=request)
