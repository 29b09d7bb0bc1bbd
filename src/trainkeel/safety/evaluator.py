"""Evaluation that counts each example once, and optionally survives being killed."""

import logging
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainkeel.base import faults, wire
from trainkeel.base.errors import Stopped
from trainkeel.cluster import merging
from trainkeel.cluster.activity import Activity
from trainkeel.cluster.collective import rank_zero_call
from trainkeel.cluster.peers import Peers
from trainkeel.cluster.shards import fetch
from trainkeel.data.batches import Layout
from trainkeel.data.feed import EvalFeed
from trainkeel.data.opening import open_source
from trainkeel.data.reading import read
from trainkeel.data.source import Batch, Source
from trainkeel.data.stream import Stream
from trainkeel.run.eval_folder import EvalFolder
from trainkeel.run.weights import digest_weights
from trainkeel.safety.readiness import DataReadiness, NoReadiness
from trainkeel.stats import Predictions, Stats, Sum

log = logging.getLogger(__name__)

MOST_BATCHES_UNMERGED = 32


@dataclass
class Tally:
    """An evaluation so far."""

    position: Any = 0
    batches: int = 0
    stats: Stats = field(default_factory=dict)
    finished: bool = False


@dataclass
class EvalContext:
    """The watchdog's clock, stop flag and class count that an evaluator uses inside train.py."""

    activity: Activity = field(default_factory=Activity)
    should_stop: Callable[[], bool] = lambda: False  # must give the same answer on all ranks
    num_classes: int | None = None


class Evaluator:
    """Starts from the first example each time."""

    save_every: int | None = None

    def __init__(
        self,
        peers: Peers,
        folder: Path | str | None = None,
        batch_size: int = 256,
        max_examples: int | None = None,
        devices: int = 1,
        readiness: NoReadiness | None = None,
        surroundings: EvalContext | None = None,
    ) -> None:
        """`batch_size` is global. Each rank's rows are padded to a multiple of its `devices`."""
        self.peers, self.max_examples = peers, max_examples
        self.folder = Path(folder) if folder else None
        self.layout = Layout(batch_size, peers.rank, peers.size, devices)
        self.readiness = readiness or DataReadiness(peers)
        self.surroundings = surroundings or EvalContext()
        self._streams: dict[int, Stream] = {}  # each remembers where its source starts

    def evaluate(
        self,
        eval_step: Callable[[Batch], Stats],
        source: Source | Iterable[Any],
        weights: Mapping[str, Any] | str,
        name: str = "eval",
        step: int = 0,
        identity: Any = None,
    ) -> dict[str, Any]:
        """The metrics of `eval_step` over `source`, with `examples`, on every rank.

        `weights` are the model's arrays by name, or a string that changes whenever they do.
        `identity` is plain data for whatever else decides the result.
        """
        if not isinstance(weights, str):
            weights = digest_weights((k, fetch(v, self.peers, k)) for k, v in weights.items())
        return merging.report(self.run(eval_step, source, weights, name, step, identity))

    def run(
        self,
        eval_step: Callable[[Batch], Stats],
        source: Source | Iterable[Any],
        weights: str,
        name: str,
        step: int,
        identity: Any,
    ) -> Stats:
        opened = self._streams.get(id(source)) or open_source(source, name, self.peers)
        if isinstance(opened, Stream):
            self._streams[id(source)] = opened
        feed = EvalFeed(opened, self.layout, self.max_examples, self.surroundings.num_classes)
        settings = [self.layout.batch_size, self.max_examples]
        ends = rank_zero_call(self.peers, f"reading the {name} set", lambda: _ends(opened))
        key = wire.digest([name, weights, feed.identity(), ends, settings, identity])
        root = self.folder if self.peers.rank == 0 else None
        with closing(EvalFolder(root, name, step, key)) as folder:
            tally = self._begin(folder, name)
            if not tally.finished:
                tally.position = feed.position_from(tally.position)
                self._count(eval_step, feed, tally, folder, name)
                tally.finished = True
                self._save(tally, folder, feed)
            folder.write_result(merging.report(tally.stats))
        return tally.stats

    def _count(
        self, eval_step: Callable, feed: EvalFeed, tally: Tally, folder: EvalFolder, name: str
    ) -> None:
        around, pending = self.surroundings, []
        items = feed.items(tally.position)
        batches = self.readiness.watch(items, tally.batches + 1, f"{name} batch", feed.filler)
        compile_grace = around.activity.long_grace
        try:
            around.activity.enter("evaluation", self.readiness.timeout)
            for batch, tally.position in batches:
                around.activity.enter("evaluation", compile_grace)
                faults.trip("evaluation", tally.batches + 1)
                pending.append(eval_step(batch) | {"examples": Sum(int(batch["mask"].sum()))})
                tally.batches, compile_grace = tally.batches + 1, 0.0
                if around.should_stop():
                    raise Stopped
                save = self.save_every and tally.batches % self.save_every == 0
                if save or len(pending) == MOST_BATCHES_UNMERGED:
                    self._merge(pending, tally, folder)
                if save:
                    self._save(tally, folder, feed)
                around.activity.enter("evaluation", self.readiness.timeout)
        except Stopped:
            self._merge(pending, tally, folder)
            self._save(tally, folder, feed)
            raise
        finally:
            batches.close()
        around.activity.enter("evaluation")
        self._merge(pending, tally, folder)

    def _merge(self, pending: list[Stats], tally: Tally, folder: EvalFolder) -> None:
        for stats in merging.gather(pending, self.peers):
            columns = {k: v.values for k, v in stats.items() if isinstance(v, Predictions)}
            folder.append_predictions(columns)
            tally.stats = merging.merge(tally.stats, _without(stats, columns))
        pending.clear()

    def _begin(self, folder: EvalFolder, name: str) -> Tally:
        return Tally()

    def _save(self, tally: Tally, folder: EvalFolder, feed: EvalFeed) -> None:
        pass


class CheckpointedEvaluator(Evaluator):
    """Saves its progress every `save_every` batches, continues from it, and keeps its result.

    Progress is keyed by the name, the weights, the data and the settings, so it is never stale.
    """

    def __init__(
        self,
        peers: Peers,
        folder: Path | str,
        batch_size: int = 256,
        max_examples: int | None = None,
        save_every: int = 50,
        devices: int = 1,
        readiness: NoReadiness | None = None,
        surroundings: EvalContext | None = None,
    ) -> None:
        super().__init__(peers, folder, batch_size, max_examples, devices, readiness, surroundings)
        self.save_every = save_every

    def _begin(self, folder: EvalFolder, name: str) -> Tally:
        saved = rank_zero_call(self.peers, f"reading the progress of {name}", folder.load_progress)
        if saved is None:
            return Tally()
        if saved["finished"]:
            log.info(f"Reusing the finished evaluation of {name}.")
        else:
            log.info(f"Continuing the evaluation of {name} after batch {saved['batches']}.")
        saved["stats"] = merging.unpack(saved["stats"])
        return Tally(**saved)

    def _save(self, tally: Tally, folder: EvalFolder, feed: EvalFeed) -> None:
        position = feed.position_to_save(tally.position)
        progress = vars(tally) | {"position": position, "stats": merging.pack(tally.stats)}
        rank_zero_call(self.peers, "saving the evaluation", lambda: folder.save_progress(progress))


def _ends(source: Any) -> str | None:
    """Tells apart sets of equal length that have no fingerprint."""
    if isinstance(source, Stream) or hasattr(source, "fingerprint"):
        return None
    return wire.digest(read(source, [0, len(source) - 1]))


def _without(stats: Stats, names: Iterable[str]) -> Stats:
    return {name: stat for name, stat in stats.items() if name not in names}
