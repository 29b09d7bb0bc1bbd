"""The process of one attempt. Even one rank gets a launcher, which records where it was killed."""

import sys

from trainkeel.cluster.launcher import launch
from trainkeel.job import Job

if __name__ == "__main__":
    sys.exit(launch(Job.from_environment()).exit_code)
