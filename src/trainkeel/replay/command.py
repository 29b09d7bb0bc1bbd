"""The command line of `trainkeel replay`. The work is in jobs/replay_job.py."""

import argparse
import tempfile
from pathlib import Path

from trainkeel.base.errors import UsageError
from trainkeel.base.files import check_output
from trainkeel.launch.launcher import start
from trainkeel.launch.replays import replay_job
from trainkeel.run.folder import read_result
from trainkeel.run.route import step_to_check_at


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
    options = parser.parse_args(args)
    run, step, output = options.run.expanduser().absolute(), options.step, options.output
    if step < 1:
        raise UsageError(f"There is no step {step}. The first is 1.")
    if output:
        check_output(output, "--output ", holds="examples")
    until, result = step_to_check_at(run, step, step - 1), read_result(run)
    with tempfile.TemporaryDirectory(prefix="trainkeel-replay-") as scratch:
        job = replay_job(
            run,
            Path(scratch),
            since=step - 1,
            until=until,
            step=step,
            debug=options.debug,
            failed_here=result.get("status") == "failed" and result["step"] == step,
            output=output and str(output.absolute()),
        )
        return start(job)
