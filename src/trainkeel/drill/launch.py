"""The process of one attempt. Even one rank gets a launcher, which records where it was killed."""

import sys

from trainkeel.config.job import Job
from trainkeel.launch.launcher import launch

if __name__ == "__main__":
    sys.exit(launch(Job.from_environment()).exit_code)
