"""`trainkeel replay`: one step of a run, made again. The work is in jobs/replay_job.py."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

from trainkeel.base.errors import UsageError
from trainkeel.base.files import check_output
from trainkeel.config import paths
from trainkeel.config.job import Job
from trainkeel.launch.launcher import start
from trainkeel.rewind.replay import find_route, read_segments, step_to_check_at
from trainkeel.run.folder import read_result


def main(args: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "trainkeel replay",
        description="Makes a step of a run again, and shows its examples by loss and its "
        "gradient's norms. Nothing is written to the run.",
    )
    parser.add_argument("run", type=Path, metavar="DIR", help="a run folder")
    parser.add_argument("--step", type=int, required=True, metavar="N", help="the first is 1")
    parser.add_argument("--output", type=Path, metavar="FILE", help="write every example, as JSON")
    parser.add_argument("--debug", action="store_true", help="stop in pdb just before the step")
    count = "by default as the run had, or 1 with train.slices"
    parser.add_argument("--processes", type=int, metavar="N", help=count)
    options = parser.parse_args(args)
    run, step, output = options.run.expanduser().absolute(), options.step, options.output
    if step < 1:
        raise UsageError(f"There is no step {step}. The first is 1.")
    if options.processes is not None and options.processes < 1:
        raise UsageError("--processes must be 1 or more.")
    if output:
        check_output(output, "--output ", holds="examples")
    until, result = step_to_check_at(run, step), read_result(run)
    request = {"step": step, "debug": options.debug, "output": output and str(output.absolute())}
    request["failed_here"] = result.get("status") == "failed" and result["step"] == step
    with tempfile.TemporaryDirectory(prefix="trainkeel-replay-") as scratch:
        job = replay_job(run, Path(scratch, "run"), step - 1, until, **request)
        if options.processes or job.config["train"].get("slices"):
            job.config["cluster"]["processes"] = options.processes or 1
        return start(job)


def replay_job(run: Path, scratch: Path, since: int, until: int, **request: Any) -> Job:
    """Returns a job that starts at `since` or before, and ends at `until`. The request has:

    `step`, to examine on the way; `debug`, to stop just before it; `failed_here`, if the run did;
    and `output`, a JSON file for the findings.
    """
    _, _, segments = find_route(run, since, until)
    latest = read_segments(run)[-1].config["data"]  # which says where moved data is
    config = paths.after_a_move(segments[-1].config | {"data": latest})
    if config["backend"].get("config"):
        raise UsageError("A Kauldron config file's steps can't be made again. Only a task's can.")
    config["run"] |= {"dir": str(scratch), "remote": None}
    config["train"]["time_limit"] = None
    config["cluster"]["restarts"] = 0
    if request.get("debug"):  # a debugger needs the terminal, and can't step through compiled code
        config["cluster"] |= {"processes": 1, "shard_size": None}
        config["train"]["compile"] = False
    request |= {"run": str(run), "since": since, "until": until}
    return Job("replay", config, ["trainkeel", "replay"], named_dir=False, request=request)
