"""The process of a job that the drill or diff starts. Even one rank gets a launcher."""

import sys

from trainkeel.base.secrecy import filter_output
from trainkeel.config.job import Job
from trainkeel.launch.launcher import launch

if __name__ == "__main__":
    filter_output()
    sys.exit(launch(Job.from_environment()).exit_code)
