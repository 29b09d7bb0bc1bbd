from pathlib import Path

import pytest

from tests.harness import needs_backend, ranks

pytestmark = [pytest.mark.slow, needs_backend("torch")]


def test_gradients_on_three_ranks():
    with ranks([[Path(__file__).with_name("three_ranks.py")]] * 3, preload="torch") as processes:
        for process in processes:
            assert "find_unused_parameters" not in process.wait().output  # DDP's own warning
