"""The order of the sum, with terms that remember how they were added."""

from functools import reduce

import numpy as np
import pytest

from tests.slices.parts import Weighted
from trainkeel.backends.slices import Plan
from trainkeel.data.batches import Layout, train_batches


class Term(str):
    def __add__(self, other):
        return Term(f"({self} {other})")


def in_pairs(terms):
    half = len(terms) // 2
    return in_pairs(terms[:half]) + in_pairs(terms[half:]) if half else terms[0]


def by_definition(count):
    tree = next(2**power for power in range(count.bit_length(), -1, -1) if count % 2**power == 0)
    trees = [in_pairs([Term(n) for n in range(at, at + tree)]) for at in range(0, count, tree)]
    return reduce(Term.__add__, trees)


def by_plan(plan):
    terms = np.empty((plan.devices, plan.rounds, plan.own), object)
    terms.flat = [Term(number) for own in plan.numbers for number in own]
    trees = []
    for round in terms.swapaxes(0, 1):
        if plan.sharded:
            trees += [in_pairs(own) for own in plan.add_pieces(round)]
        else:
            trees += list(plan.add_pieces(np.array([in_pairs(own) for own in round], object)))
    return reduce(Term.__add__, trees)


@pytest.mark.parametrize("sharded", [False, True])
def test_every_number_of_devices_adds_in_the_same_order(sharded):
    for count in range(1, 49):
        for devices in (n for n in range(1, count + 1) if count % n == 0):
            assert by_plan(Plan(count, devices, sharded)) == by_definition(count), (count, devices)


@pytest.mark.parametrize("batch_size", [12, 13, 30])
def test_the_ranks_rows_join_to_one_batch_with_its_padding(batch_size):
    def epoch(ranks):
        layouts = [Layout(batch_size, r, ranks, 12 // ranks, 12, True) for r in range(ranks)]
        feeds = [train_batches(Weighted(), each, range(9), 0, 0, total=70) for each in layouts]
        return [
            [np.concatenate([item.batch[k] for item in items]).tolist() for k in ("inputs", "mask")]
            for items in zip(*feeds, strict=True)
        ]

    assert sum(sum(mask) for _, mask in epoch(1)) == 70
    assert epoch(1) == epoch(2) == epoch(3) == epoch(12)
