"""Running a job in this process, or in workers of its own."""

from trainkeel.cluster.placement import find_placement
from trainkeel.config.job import Job
from trainkeel.launch.launcher import launch


def start(job: Job) -> int:
    cluster = job.config["cluster"]
    if find_placement().size == 1 and (cluster["processes"] > 1 or cluster["restarts"]):
        return launch(job).exit_code
    from trainkeel.launch.worker import Worker  # a launcher has no need of the engine

    return Worker(job).run()  # in this process, so that debuggers work
