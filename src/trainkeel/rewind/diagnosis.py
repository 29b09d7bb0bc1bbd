"""Looking into one step: its examples and their losses, and why it stopped being finite."""

import logging
import math
import shlex
import threading
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from trainkeel.base import tree
from trainkeel.base.arrays import widen
from trainkeel.base.errors import NotFinite, RunError, Stopped, describe
from trainkeel.base.probe import Probe
from trainkeel.base.rng import seed_for_step
from trainkeel.cluster import merging
from trainkeel.cluster.peers import Peers
from trainkeel.data.batches import Item
from trainkeel.engine.parts import Parts
from trainkeel.engine.trainer import Trainer
from trainkeel.rewind.replay import Replay, go_to

log = logging.getLogger(__name__)

SECONDS_TO_SEARCH = 60.0
SKIP = "To go on without such steps, add train.on_non_finite=skip."
SAME_AGAIN = "Made again, the step fails in the same way."
NOT_AGAIN = "Made again, the step is finite: the fault didn't repeat, so the data isn't the cause."
LOWER = "Try a lower optimizer.lr or train.clip_norm=1. debug=nans names the operation."


@dataclass
class Example:
    index: int
    origin: str | None = None  # its file or row, where the source knows
    bad_input: str | None = None  # the first of its fields that isn't finite
    loss: float | None = None

    def __str__(self) -> str:
        return f"example {self.index}" + (f" ({self.origin})" if self.origin else "")


def examples_of(trainer: Trainer, step: int) -> tuple[Item, list[Example]]:
    """Returns this rank's rows of a step that is still to come, and all ranks' examples."""
    item, indices = trainer.feed.look_at(step, ahead=step - 1 - trainer.progress.step)
    fields = [(tree.dotted(path), a) for path, a in tree.leaves(item.batch) if _has_rows(a, item)]
    floats = [(name, widen(array)) for name, array in fields if array.dtype.kind not in "iub"]
    mine: list[Any] = [
        [index, next((name for name, a in floats if not np.isfinite(a[row]).all()), None)]
        for row, index in enumerate(indices)
    ]
    peers = trainer.peers
    found = peers.fold("a step's examples", mine if peers.data.counted else [], list.__add__)
    return item, [Example(index, trainer.feed.origin(index), bad) for index, bad in found]


def score(trainer: Trainer, item: Item, examples: list[Example]) -> None:
    """Gives each example the loss that the task's `eval_step` finds for it alone."""
    runtime, peers = trainer.runtime, trainer.peers
    real = [int(item.batch["mask"].sum())] if peers.data.counted else []
    counts = peers.fold("rows of a batch", real, list.__add__)
    places = [(rank, row) for rank, count in enumerate(counts) for row in range(count)]
    coupled_rows = getattr(trainer.task, "coupled_rows", False)
    coupled_rows |= not all(_has_rows(array, item) for _, array in tree.leaves(item.batch))
    with runtime.evaluating(trainer.flush()) as eval_step:
        for example, (rank, row) in zip(examples, places, strict=True):
            trainer.activity.enter("evaluation", trainer.activity.long_grace)
            seed_for_step(trainer.config.seed, "evaluation", runtime.rng_rank)
            batch, index = item.batch, item.index
            if not coupled_rows:  # the others can then be left out, and aren't computed for nothing
                rows = [row if rank == peers.data.rank else 0] * runtime.parts
                batch, index = _select_rows((batch, index), rows)
                row = 0
            counted = (np.arange(len(batch["mask"])) == row) & (rank == peers.data.rank)
            batch = batch | {"mask": counted.astype(np.float32)}
            stats = eval_step(batch, index, trainer.progress.step)
            losses = {name: stat for name, stat in stats.items() if name == "loss"}
            loss = merging.report(merging.gather([losses], peers)[0]).get("loss")
            example.loss = None if loss is None else float(loss)


def _has_rows(array: np.ndarray, item: Item) -> bool:
    return array.shape[:1] == item.batch["mask"].shape


def _select_rows(arrays: Any, rows: list[int]) -> Any:
    return tree.map_leaves(lambda _, array: array[rows], arrays)


def _blame_input(examples: list[Example]) -> str | None:
    if not (bad := [example for example in examples if example.bad_input]):
        return None
    more = f", as do {len(bad) - 1} more of the batch" if len(bad) > 1 else ""
    found = f"{bad[0]} has NaN or infinity in {bad[0].bad_input!r}{more}"
    return f"The input is bad: {found}. Fix the data. {SKIP}"


def cause_in(peers: Peers, probe: Probe, examples: list[Example]) -> str | None:
    """Returns None if the step's losses, outputs and gradients were all finite."""
    mine = [probe.bad_output(), probe.bad_gradient()]
    layer, parameter = peers.fold(
        "the cause of a NaN", mine, lambda a, b: [x or y for x, y in zip(a, b, strict=True)]
    )
    bad = [e for e in examples if e.loss is not None and not math.isfinite(e.loss)]
    if layer and (bad or parameter):
        where = f"The first bad output is that of {layer}."
    elif bad:
        where = "Every layer's output is finite, so look at the loss function."
    elif parameter:
        where = f"Every layer's output is finite, and the first bad gradient is {parameter}'s."
    else:
        return None
    if 0 < len(bad) <= len(examples) / 2:
        more = f" and {len(bad) - 1} more" if len(bad) > 1 else ""
        source = f"It comes from {bad[0]}{more}, whose input is finite."
        return _blame_input(bad) or f"{source} {where} {SKIP}"
    if odd := next((example for example in examples if example.bad_input), None):
        has = f"{odd} has NaN or infinity in {odd.bad_input!r}"
        return f"{where} Unless your model expects it, the cause is that {has}. {LOWER}"
    return f"The input is finite. {where} {LOWER}"


def raise_with_cause(parts: Parts, failed: Trainer, error: NotFinite) -> NoReturn:
    """All ranks call this, as all get the same error. The trainer can't be used afterwards."""
    activity, phase, step, cause = failed.activity, failed.activity.phase, error.step, LOWER
    bad_input = None
    try:
        if parts.can_go_back:
            _prepare_search(failed, parts.session.stop)
            replay = Replay(parts.session, failed.path, failed.path / ".searching", step - 1, step)
            trainer = replay.start()
            trainer.checkpoints, bad_input = None, _find_bad_input(trainer, step)
            step, cause = _search(trainer, step, bad_input, parts.session.on_gpu)
            replay.close()
    except Exception as problem:  # which mustn't hide the error that it was to explain
        log.debug("The search for the cause failed:", exc_info=problem)
        why = "took too long" if isinstance(problem, Stopped) else f"failed ({describe(problem)})"
        command = shlex.join(["trainkeel", "replay", str(failed.path), "--step", str(step)])
        cause = f"The search for the cause {why}, so the step wasn't made again. "
        cause += f"To look at the step, run: {command}\n{bad_input or LOWER}"
    earlier = f" The first bad step is {step}." if step < error.step else ""
    activity.step = step
    activity.enter(phase)
    raise RunError(f"{error}.{earlier} {cause}") from None


def _prepare_search(failed: Trainer, stop: threading.Event) -> None:
    if failed.checkpoints:
        failed.checkpoints.wait()
    failed.bar.close()
    failed.records.note_progress(failed.progress)  # the way back is found in the records
    failed.state = {}  # its memory is needed
    deadline = threading.Timer(SECONDS_TO_SEARCH, stop.set)
    deadline.daemon = True
    deadline.start()
    log.info(f"Looking for the cause of a NaN, for at most {SECONDS_TO_SEARCH:.0f} s.")


def _find_bad_input(trainer: Trainer, step: int) -> str | None:
    """A bad input shows with any finite weights, so this is known even if the search is cut short.

    A NaN that leaves the loss finite is one that the model expects, such as a gap.
    """
    if not trainer.feed.can_seek:
        return None
    item, examples = examples_of(trainer, step)
    if not _blame_input(examples):
        return None
    score(trainer, item, examples)
    return _blame_input([e for e in examples if e.loss is None or not math.isfinite(e.loss)])


def _search(trainer: Trainer, step: int, bad_input: str | None, on_gpu: bool) -> tuple[int, str]:
    """Returns the first bad step and its cause."""
    go_to(trainer, step - 2)  # a bad gradient shows only in the next step's loss
    for suspect in range(trainer.progress.step + 1, step + 1):
        trainer.evaluate_if_due()
        item, examples = examples_of(trainer, suspect)
        score(trainer, item, examples)
        try:
            with trainer.runtime.probing(trainer.state, probe := Probe(layers=True)):
                go_to(trainer, suspect)
            trainer.read_stats()
            trainer.check_finite()
        except NotFinite:
            cause = (suspect == step and bad_input) or cause_in(trainer.peers, probe, examples)
            return suspect, f"{SAME_AGAIN} {cause or f'No layer shows the cause. {LOWER}'}"
    if on_gpu and not trainer.config.train.deterministic:
        return step, f"{NOT_AGAIN} Without train.deterministic, other rounding may be the reason."
    return step, f"{NOT_AGAIN} Suspect the hardware: train.verify_every names a faulty device."
