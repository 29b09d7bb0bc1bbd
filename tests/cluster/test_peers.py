import pickle
import threading
from types import SimpleNamespace

import numpy as np
import pytest

from tests.cluster.threads import Shelf, Store, on_ranks
from trainkeel.base import wire
from trainkeel.cluster import (
    CollectiveError,
    Peers,
    assert_same,
    collective_call,
    is_oom_error,
    peers,
    propagate_error,
    rank_zero_call,
    signals,
)
from trainkeel.cluster.collective import share_out
from trainkeel.cluster.placement import Placement, find_placement


def one_message(errors):
    assert all(isinstance(error, CollectiveError) for error in errors), errors
    (message,) = {str(error) for error in errors}
    return message


@pytest.mark.parametrize("size", [1, 2, 3, 6, 17, 32])
def test_an_exchange_is_in_rank_order_cheap_and_tidy(size, monkeypatch):
    monkeypatch.setattr(peers, "LATE_AFTER", 20)  # a busy machine would add polls to the count
    shelf = Shelf()
    results = on_ranks(
        size, lambda p: [p.exchange("x", (p.rank, n)) for n in range(3)], shelf=shelf
    )
    assert results == [[[(rank, n) for rank in range(size)] for n in range(3)]] * size
    assert max(shelf.calls.values(), default=0) <= 3 * 15
    assert shelf.data == {}


def test_a_tally_counts_every_rank_but_names_only_a_few():
    even, odd = on_ranks(32, lambda p: p.tally("x", p.rank % 2))[5]
    assert (even, odd) == ((0, 16, [*range(0, 16, 2)]), (1, 16, [*range(1, 16, 2)]))
    errors = on_ranks(32, lambda p: propagate_error(p, "x", "bad" if p.rank % 2 else None))
    assert one_message(errors) == "x failed on ranks 1, 3, 5, 7, 9, 11, 13, 15 and 8 more: bad"
    errors = on_ranks(32, lambda p: propagate_error(p, "x", f"own {p.rank}"))
    assert one_message(errors).splitlines() == [f"x failed on rank {r}: own {r}" for r in range(8)]


@pytest.mark.parametrize("size", [1, 2, 6, 32])
def test_rank_zero_deals_out_and_collects(size):
    def deal(p):
        share = share_out(p, "x", lambda: list(range(40)))
        return share, p.collect("y", p.rank)

    shelf = Shelf()
    shares, collected = zip(*on_ranks(size, deal, shelf=shelf), strict=True)
    assert shares == tuple([*range(rank, 40, size)] for rank in range(size))
    assert collected == ([*range(size)], *([rank] for rank in range(1, size)))
    assert shelf.data == {}


@pytest.mark.parametrize(("cost", "gap"), [(0.001, 4), (0.25, 40)])
def test_ranks_poll_less_often_where_it_is_slow(monkeypatch, cost, gap):
    now, polls = [0.0], []
    monkeypatch.setattr(signals, "time", SimpleNamespace(monotonic=lambda: now[0]))

    def fold(label, mine, combine):
        now[0] += cost
        polls.append(step)
        return combine(mine, [*mine[:3], 9.0])  # the other rank came early, and waited long

    agreement = signals.Agreement(SimpleNamespace(size=2, fold=fold), threading.Event())
    for step in range(300):  # noqa: B007
        now[0] += 0.125
        agreement.poll()
    assert polls[-1] - polls[-2] in (gap - 1, gap)


@pytest.mark.parametrize("absent", [0, 2, 8])
def test_a_rank_that_never_arrives_is_named(absent):
    results = on_ranks(9, lambda p: p.rank == absent or p.barrier("lunch"), timeout=2)
    del results[absent]
    assert one_message(results) == f"rank {absent} didn't reach 'lunch' within 2 s"


def test_ranks_at_different_calls_are_told():
    message = one_message(on_ranks(7, lambda p: p.barrier("save" if p.rank == 4 else "log")))
    assert "'log'" in message and "rank 4 at 'save'" in message


@pytest.mark.parametrize(
    "forged",
    [
        b"\xc1garbage",
        pickle.dumps({"rank": 2}),
        wire.encode({"rank": 2, "size": 3}),
        wire.encode({"rank": 1, "size": 3, "label": "x", "value": [1]}),
        wire.encode({"rank": 2, "size": 4, "label": "x", "value": [2]}),
    ],
    ids=["malformed", "pickle", "incomplete", "duplicate", "another world"],
)
def test_a_bad_record_fails_on_every_rank(forged):
    class Forging(Store):
        def set(self, key, value):
            super().set(key, forged if key.endswith("up/2") else value)

    errors = on_ranks(3, lambda p: p.exchange("x", p.rank), store=Forging)
    assert one_message(errors).startswith("bad record for rank 2")


def test_only_plain_data_crosses():
    errors = on_ranks(3, lambda p: p.exchange("x", object() if p.rank == 2 else 0))
    assert "rank 2 can't send its value" in one_message(errors)


def test_many_ranks_without_a_group_are_refused():
    with pytest.raises(CollectiveError, match="process group"):
        Peers(0, 2)
    with pytest.raises(CollectiveError, match="expected Peers"):
        propagate_error(None, "x", None)


def test_subgroups_work_side_by_side_and_name_ranks_of_the_job():
    def check(p):
        group = p.subgroup(range(p.rank % 2, 6, 2))
        assert group.exchange("who", p.rank) == list(range(p.rank % 2, 6, 2))
        assert_same(p.subgroup(group.members), "sample", {"index": 7, "rng": [1, p.rank == 5]})

    results = on_ranks(6, check)
    assert results[::2] == [None] * 3
    assert one_message(results[1::2]) == "sample differs in rng[1]: rank 5 from rank 1"


def test_a_failure_is_the_same_everywhere_and_chained_where_it_happened():
    errors = on_ranks(4, lambda p: collective_call(p, "load", lambda: [0, {}, 0, None][p.rank] + 1))
    first, second = one_message(errors).splitlines()
    assert first.startswith("load failed on rank 1: TypeError") and "rank 3" in second
    assert [type(error.__cause__) for error in errors] == [type(None), TypeError] * 2


def test_rank_zero_shares_its_result_or_its_failure():
    assert on_ranks(3, lambda p: rank_zero_call(p, "x", lambda: {"by": p.rank})) == [{"by": 0}] * 3
    errors = on_ranks(3, lambda p: rank_zero_call(p, "x", lambda: 1 / 0))
    assert "x failed on rank 0: ZeroDivisionError" in one_message(errors)


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}, True),
        (np.arange(6).reshape(2, 3), np.asfortranarray(np.arange(6).reshape(2, 3)), True),
        (float("nan"), float("nan"), True),
        (1, 1.0, False),
        ({"a.b": 1}, {"a": {"b": 1}}, False),
        ({"a": {}}, {}, False),
        (np.zeros(2, np.int32), np.zeros(2, np.float32), False),
    ],
)
def test_identity_is_of_the_canonical_form(one, other, same):
    results = on_ranks(2, lambda p: assert_same(p, "it", [one, other][p.rank]))
    assert (results == [None, None]) if same else ("it differs" in one_message(results))


@pytest.mark.parametrize(
    "cause",
    [
        MemoryError(),
        RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB"),
        RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes"),
        RuntimeError("cuDNN error: CUDNN_STATUS_NOT_SUPPORTED. This error may appear if"),
        ValueError("RESOURCE_EXHAUSTED: Failed to allocate request"),
    ],
)
def test_out_of_memory_is_recognised_through_its_causes(cause):
    outer = RuntimeError("the step failed")
    assert not is_oom_error(outer)
    outer.__cause__, cause.__context__ = cause, outer
    assert is_oom_error(outer)


def test_a_storage_error_is_not_out_of_memory():
    assert not is_oom_error(ValueError("RESOURCE_EXHAUSTED: Failed to open [os_error_code='24']"))


def test_each_launchers_variables_give_the_placement():
    srun = {"SLURM_PROCID": "5", "SLURM_STEP_NUM_TASKS": "8", "SLURM_LOCALID": "1"}
    srun |= {"SLURM_STEP_TASKS_PER_NODE": "4(x2)", "SLURM_STEP_NODELIST": "gpu[07,09-10],big1"}
    found = find_placement(srun)
    assert found == Placement(5, 8, 1, 4, "gpu07", found.port)
    torchrun = {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "head", "MASTER_PORT": "29500"}
    assert find_placement(srun | torchrun) == Placement(1, 2, 0, 1, "head", 29500)
    assert find_placement({"SLURM_NTASKS": "4", "SLURM_PROCID": "0"}) == Placement()
