"""`train.verify_every`: makes a step twice, to find a device that computes wrongly."""

import copy
import socket
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

from trainkeel.base import wire
from trainkeel.base.errors import UnfitStep, UsageError
from trainkeel.base.rng import seed_for_step
from trainkeel.cluster import merging
from trainkeel.cluster.peers import CollectiveError
from trainkeel.data.batches import Item
from trainkeel.engine.runtime import LAST_STAGE, Checksum
from trainkeel.task import State

if TYPE_CHECKING:
    from trainkeel.engine.trainer import Trainer

APART = "on JAX, train.slices tells them apart"
Update = Callable[[Item, int], tuple[State, Any]]


class Verifier:
    def __init__(self, trainer: "Trainer", update: Update, on_gpu: bool) -> None:
        if on_gpu and not trainer.config.train.deterministic:
            raise UsageError(
                "train.verify_every compares a step's bits, which repeat on a GPU only with "
                "train.deterministic=true. Add that."
            )
        self._trainer, self._update = trainer, update
        self._trust(trainer.progress.step)  # these devices had no part in earlier steps

    def update(self, item: Item, step: int) -> tuple[State, Any]:
        """Returns the result of the second time, so that the state needs no third copy."""
        trainer = self._trainer
        undo, _, first = self._attempt(item, step)
        undo()
        del undo  # it holds a copy of the state
        undo, stats, second = self._attempt(item, step)
        if suspects := self._differences(first, second):
            undo()
            _, _, third = self._attempt(item, step)
            if self._differences(first, third) and self._differences(second, third):
                raise UnfitStep(
                    f"train.verify_every made step {step} three times, with three results. Set "
                    "train.deterministic=true. If it is set, the step draws from a generator with "
                    "no seed, or keeps state that no checkpoint holds, or else a device is faulty: "
                    f"{_places(suspects)}."
                )
            self._fail(step, suspects)
        self._trust(step)
        return trainer.state, stats

    def _attempt(self, item: Item, step: int) -> tuple[Callable[[], None], Any, list[Checksum]]:
        """Makes the step. Returns a function that takes it back, its stats and its checksums."""
        trainer, runtime = self._trainer, self._trainer.runtime
        restore, put_back = runtime.snapshot(trainer.flush()), trainer.attributes.snapshot()

        def undo() -> None:
            trainer.state = restore(trainer.state)
            put_back()

        seed_for_step(trainer.config.seed, step, runtime.rng_rank)
        with runtime.gradient_checksums(trainer.state) as sums:
            trainer.state, stats = self._update(copy.deepcopy(item), step)
        sums += runtime.state_checksums(trainer.flush())
        one = next(stats.on_host().each()) if isinstance(stats, merging.Stacked) else stats
        digest = wire.digest(merging.pack(merging.own_share(one, trainer.peers)))
        device = (
            runtime.device_name if runtime.devices == 1 and not runtime.global_batches else None
        )
        return undo, stats, [*sums, Checksum(LAST_STAGE + 1, device, "stats", digest)]

    def _differences(self, first: list[Checksum], second: list[Checksum]) -> list[list[Any]]:
        """Returns all ranks' of the earliest stage, since a wrong value soon reaches every rank."""
        peers, host = self._trainer.peers, socket.gethostname()
        odd = sorted({*first} ^ {*second}, key=lambda each: each.stage)
        by_device = {each.device: each.name for each in odd if each.stage == odd[0].stage}
        mine = [[odd[0].stage, peers.rank, host, *pair] for pair in by_device.items()]

        def earliest(left: list[Any], right: list[Any]) -> list[Any]:
            stage = min((each[0] for each in left + right), default=0)
            return [each for each in left + right if each[0] == stage][:8]

        return peers.fold("comparing a step", mine, earliest)

    def _trust(self, step: int) -> None:
        self._trusted = step
        if checkpoints := self._trainer.checkpoints:
            checkpoints.trusted_step = step

    def _fail(self, step: int, suspects: list[list[Any]]) -> NoReturn:
        """The device may have erred in steps that weren't compared, so their checkpoints go."""
        trainer, checkpoints, good = self._trainer, self._trainer.checkpoints, 0
        trainer.begin()
        if checkpoints:
            checkpoints.wait()
            steps = checkpoints.steps(committed=False)
            good = max((each for each in steps if each <= self._trusted), default=0)
            trainer.records.note_untrusted(self._trusted, good)
            for each in steps if checkpoints.owns_local_dir else ():
                if each > self._trusted:
                    checkpoints.shelve(each, "unverified")
            trainer.peers.barrier("setting checkpoints aside")
        raise CollectiveError(
            f"step {step} was made twice from the same state, and its {suspects[0][4]} differed, "
            f"first on {_places(suspects)}. A third time agreed with one of them, so suspect the "
            f"hardware. Nothing after step {self._trusted} is trusted, and the run continues from "
            f"step {good}.",
            [rank for _, rank, *_ in suspects],
            phase="step",
        )


def _places(suspects: list[list[Any]]) -> str:
    places = [f"rank {rank}, host {host}, device {device}" for _, rank, host, device, _ in suspects]
    if any(device is None for *_, device, _ in suspects):
        return f"one of the devices ({APART})"
    return places[0] if len(places) == 1 else f"one of {'; '.join(places)} ({APART})"
