"""Processes that share a data rank, as under tensor parallelism, and their parts of a resume."""

import numpy as np
import pytest

from tests.cluster.threads import on_ranks
from tests.data.sources import Counting, indexed
from tests.harness import PLAIN, Run
from tests.samples.plain import PlainRuntime
from trainkeel.base.faults import Fault
from trainkeel.cluster.collective import rank_zero_record
from trainkeel.cluster.peers import DataRank
from trainkeel.safety import CheckpointedEvaluator
from trainkeel.stats import Concat


def pair_up(peers):
    peers.data = DataRank(peers.rank // 2, peers.size // 2, counted=peers.rank % 2 == 0)


class Paired(PlainRuntime):
    """Both processes of a pair compute the whole model, and each sums with its like in the rest."""

    def __init__(self, settings, placement):
        super().__init__(settings, placement)
        pair_up(self.peers)
        self.arrays.replica_checksums = lambda state: {"model": state["model"]}

    def init(self, task, model_only=False):
        state = super().init(task, model_only)
        self.collectives = self.peers.subgroup(range(self.peers.rank % 2, self.peers.size, 2))
        return state

    def train_step(self, state, batch, *more):
        noise = np.random.normal(size=batch["inputs"].shape) / 100  # from the global generator
        return super().train_step(state, batch | {"inputs": batch["inputs"] + noise}, *more)


class Unpaired(Paired):
    __init__, init = PlainRuntime.__init__, PlainRuntime.init


@pytest.mark.slow
def test_two_pairs_train_and_resume_as_two_processes_do(tmp_path):
    oracle = Run(tmp_path / "two", *PLAIN, f"backend._target_={__name__}.Unpaired")
    oracle.train("cluster.processes=2")
    run = Run(tmp_path / "four", *PLAIN, f"backend._target_={__name__}.Paired")
    run.train("cluster.processes=4", code=1, fault=Fault("raise", "step", 25, rank=3))
    assert "Resuming from step" in run.train("cluster.processes=4").output
    run.assert_equals(oracle)


@pytest.mark.parametrize("sizes", [None, 60, [45, 15]], ids=["indexed", "stream", "divided"])
def test_a_pair_evaluates_the_same_examples_and_they_count_once(sizes, tmp_path):
    def evaluate(peers, fail_at):
        pair_up(peers)
        read = []

        def step(batch):
            read.append(batch["inputs"][:, 0].tolist())
            assert len(read) != fail_at
            return {"seen": Concat(batch["inputs"][:, 0], batch["mask"])}

        source = indexed(60) if sizes is None else Counting(sizes, peers.data.rank)
        evaluator = CheckpointedEvaluator(peers, tmp_path, batch_size=8, save_every=3)
        return evaluator.evaluate(step, source, "weights"), read

    assert all(isinstance(error, AssertionError) for error in on_ranks(4, lambda p: evaluate(p, 5)))
    results, read = zip(*on_ranks(4, lambda peers: evaluate(peers, None)), strict=True)
    assert read[0] == read[1] != read[2] == read[3]
    assert indexed(1)[0]["inputs"][0] not in read[0][0]  # it continued
    for result in results:
        assert result["examples"] == 60
        assert sorted(result["seen"]) == sorted(row["inputs"][0] for row in indexed(60))


@pytest.mark.parametrize("saved_by", [1, 3, 6, 9])
def test_a_rank_gets_only_its_own_entry_of_a_record_and_the_first(saved_by):
    def receive(peers):
        record = {"step": 7, "losses": [1, 2], "position": [f"at {n}" for n in range(saved_by)]}
        return rank_zero_record(peers, "x", lambda: record, {"position": peers.rank, "absent": 0})

    for rank, record in enumerate(on_ranks(6, receive)):
        position = [f"at {n}" if n in (0, rank) else None for n in range(saved_by)]
        assert record == {"step": 7, "losses": [1, 2], "position": position}
