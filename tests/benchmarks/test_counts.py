"""A step's work beside the bare loop's, counted, so that a slowdown fails with no clock."""

import json
from collections import Counter

import pytest

from tests.harness import backends, python

pytestmark = pytest.mark.slow

# The most that a step may do beyond the bare loop's. On the MLP, an operator or five calls in the
# loop cost about 0.4% of a step, so measure with `make bench` before raising one of these.
MOST_EXTRA = {
    "torch": {
        "mlp": {"operators": 9.5, "bytes": 30_000, "calls": 48, "reader": 75},
        "transformer": {"operators": 24, "bytes": 1_600_000, "calls": 240, "reader": 90},
    },
    "jax": {"mlp": {"calls": 140, "reader": 75}},
}


@pytest.mark.parametrize("backend", backends())
def test_a_step_does_little_more_than_the_bare_loops(backend, tmp_path):
    python("tests/benchmarks/counting.py", backend, tmp_path, *MOST_EXTRA[backend], preload=backend)
    counts = json.loads((tmp_path / "counts.json").read_text())
    for model, limits in MOST_EXTRA[backend].items():
        for kind, limit in limits.items():
            ours, bare = (Counter(counts[model][loop][kind]) for loop in ("ours", "bare"))
            assert ours, f"no {kind} were counted"
            extra, largest = ours.total() - bare.total(), (ours - bare).most_common(25)
            assert extra <= limit, f"{model} has {extra:,.1f} more {kind} a step: {largest}"
