"""Evaluation that counts each example once, and optionally survives being killed."""

from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, Self

from trainkeel.base import wire
from trainkeel.cluster import merging
from trainkeel.cluster.collective import rank_zero_call
from trainkeel.cluster.peers import Peers
from trainkeel.data.batches import Item, Layout
from trainkeel.data.feed import EvalFeed
from trainkeel.data.opening import open_source
from trainkeel.data.reading import read
from trainkeel.data.source import Batch, Source
from trainkeel.data.stream import Stream
from trainkeel.run.eval_folder import EvalFolder
from trainkeel.run.weights import digest_weights
from trainkeel.safety.readiness import DataReadiness, NoReadiness
from trainkeel.safety.resumable_pass import EvalContext, ResumablePass, when_complete
from trainkeel.stats import Predictions, Stats, Sum


class Evaluator:
    """Saves no progress, so each evaluation starts from the first example."""

    save_every: int | None = None
    keeps_progress = False
    latest_folder: Path | None = None  # on rank 0, where the last evaluation wrote its files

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
        self.layout = Layout(batch_size, peers.data.rank, peers.data.size, devices)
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
        """Returns the metrics of `eval_step` over `source`, with `examples`, on every rank.

        `weights` are the model's arrays by name, or a string that changes whenever they do.
        `identity` is plain data for whatever else decides the result.
        """
        if not isinstance(weights, str):
            arrays = ((k, merging.fetch(v, self.peers, k)) for k, v in weights.items())
            weights = digest_weights(arrays)
        stats = self.run(
            lambda item, _: eval_step(item.batch), source, weights, name, step, identity
        )
        return merging.report(stats)

    def run(
        self,
        eval_step: Callable[[Item, int], Stats],
        source: Source | Iterable[Any],
        weights: str,
        name: str,
        step: int,
        identity: Any,
    ) -> Stats:
        """As `evaluate`, but takes the weights' digest and returns the merged stats.

        `eval_step` gets each item with the number of those before it.
        """
        opened = self._streams.get(id(source)) or open_source(source, name, self.peers)
        if isinstance(opened, Stream):
            self._streams[id(source)] = opened
        feed = EvalFeed(opened, self.layout, self.max_examples, self.surroundings.num_classes)
        settings = [self.layout.batch_size, self.max_examples]
        ends = rank_zero_call(self.peers, f"reading the {name} set", lambda: _ends(opened))
        key = wire.digest([name, weights, feed.identity(), ends, settings, identity])
        root = self.folder if self.peers.rank == 0 else None
        with closing(EvalFolder(root, name, step, key)) as folder:
            self.latest_folder = folder.path
            this_pass = _Pass(self, name, eval_step, feed, folder)
            this_pass.run()
            folder.write_result(merging.report(this_pass.stats))
            when_complete(folder.complete)
        return this_pass.stats


class CheckpointedEvaluator(Evaluator):
    """Saves its progress every `save_every` batches, and continues from it if it was cut short.

    A change of the name, the weights, the data, the settings or your code starts it again. Pass
    whatever else decides the result as `identity`.
    """

    keeps_progress = True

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


class _Texts(Predictions):
    """A column of the examples' own strings, as a list."""

    def on_host(self, fetch: Any) -> Self:
        return self

    def merge(self, other: Self) -> Self:
        return type(self)(self.values + other.values)


class _Pass(ResumablePass):
    """One evaluation of one set. Its totals are `Stats`, and its predictions go to a file."""

    def __init__(
        self, owner: Evaluator, name: str, eval_step: Callable, feed: EvalFeed, folder: EvalFolder
    ) -> None:
        super().__init__(
            name, owner.peers, owner.surroundings, owner.save_every, owner.readiness.timeout
        )
        self.readiness, self.keeps_progress = owner.readiness, owner.keeps_progress
        self.eval_step, self.feed, self.folder = eval_step, feed, folder
        self.position: Any = 0
        self.stats: Stats = {}

    def read(self) -> Generator[Item, None, None]:
        self.position = self.feed.position_from(self.position)
        items, unit = self.feed.items(self.position), f"{self.name} batch"
        return self.readiness.watch(items, self.batches + 1, unit, self.feed.filler)

    def step(self, item: Item) -> list[Stats]:
        self.position = item.position
        stats = self.eval_step(item, self.batches)
        stats |= {"examples": Sum(int(item.batch["mask"].sum()))}
        if item.texts and any(map(is_column, stats.values())):
            taken = {"index", "label", "prediction", *stats}
            texts = {f"data.{k}" if k in taken else k: _Texts(v) for k, v in item.texts.items()}
            stats = texts | stats
        return [stats]

    def has_new_shape(self, item: Item) -> bool:
        return item.new_shape

    def merge(self, outputs: list[Stats]) -> None:
        """Predictions go to rank 0 alone, which writes them."""
        rows = [{k: v for k, v in stats.items() if is_column(v)} for stats in outputs]
        others = [{k: v for k, v in stats.items() if not is_column(v)} for stats in outputs]
        for stats in merging.gather(others, self.peers):
            self.stats = merging.merge(self.stats, stats)
        for stats in merging.gather(rows, self.peers, share=False) if any(rows) else ():
            columns = {name: column.values for name, column in stats.items()}
            if (offset := self.context.label_offset) is not None:
                columns |= {
                    k: columns[k].astype("f8") + offset
                    for k in {"label", "prediction"} & {*columns}
                }
            self.folder.append_predictions(_with_names(columns, self.context.class_names))

    def save(self, progress: dict[str, Any]) -> None:
        position = self.feed.position_to_save(self.position)
        saved = progress | {"position": position, "stats": merging.pack(self.stats)}
        rank_zero_call(self.peers, "saving the evaluation", lambda: self.folder.save(saved))

    def load(self) -> dict[str, Any] | None:
        return self.folder.load()

    def restore(self, saved: dict[str, Any]) -> bool:
        stats = merging.unpack(saved["stats"])
        if merging.non_finite_losses(stats):  # it has failed, and the cause may have been fixed
            return False
        self.position, self.stats = saved["position"], stats
        self.folder.keep_predictions()
        return True


def is_column(stat: Any) -> bool:
    """Returns whether it holds predictions. A list has a stat for each slice."""
    return isinstance(stat[0] if isinstance(stat, list) else stat, Predictions)


def _with_names(columns: dict[str, Any], class_names: list[str] | None) -> dict[str, Any]:
    names = dict(enumerate(class_names or ()))  # a model may have spare classes
    return columns | {
        key: [names.get(number, number) for number in values.tolist()]
        for key, values in columns.items()
        if key in ("label", "prediction") and values.ndim == 1 and values.dtype.kind in "iu"
    }


def _ends(source: Any) -> str | None:
    """Hashes the first and last examples, to tell apart sets that have no fingerprint."""
    if isinstance(source, Stream) or hasattr(source, "fingerprint"):
        return None
    return wire.digest(read(source, [0, len(source) - 1]))
