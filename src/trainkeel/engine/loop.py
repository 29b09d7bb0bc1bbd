"""The training loop. Every rank runs it, and takes each branch at the same step."""

from trainkeel.base.errors import Stopped
from trainkeel.engine.training import Training, due


def train(run: Training) -> str:
    """Returns "finished" or "preempted"."""
    try:
        if run.progress.evaluation_owed:  # the last attempt ended between a save and its evaluation
            run.evaluate()
        for item in run.batches():
            run.train_step(item)
            after_step(run)
            if run.out_of_patience:
                break
        finish(run)
    except Stopped:
        run.save()
        return "preempted"
    return "finished"


def after_step(run: Training) -> None:
    config, step = run.config, run.progress.step
    last = step == run.steps
    decision = run.confer()  # a signal or the clock on any one rank counts for all
    run.progress.evaluation_owed = run.evaluates and (last or run.evaluation_due(step))

    if last or due(step, config.train.log_every):
        run.log()
    # Saving comes first, so that the best step has a checkpoint, and an evaluation that is cut
    # short continues on the same weights.
    if run.progress.evaluation_owed or decision.save or due(step, config.checkpointer.every):
        run.save()
    if decision.stop and not last:
        raise Stopped
    if run.progress.evaluation_owed:
        run.evaluate()


def finish(run: Training) -> None:
    """However training ended, its last step is logged, saved, evaluated and exported."""
    run.log()
    run.progress.evaluation_owed = run.evaluates and run.evaluated_step != run.progress.step
    run.save()
    if run.progress.evaluation_owed:
        run.evaluate()
    run.export("model.safetensors")
