from pathlib import Path

import pytest

from tests.harness import backends, ranks


@pytest.mark.slow
@pytest.mark.parametrize("backend", backends())
def test_the_layers_work_in_someone_elses_loop(backend, tmp_path):
    command = [Path(__file__).with_name("own_loop.py"), backend, tmp_path]
    with ranks([command] * 3, preload=backend) as processes:
        for process in processes:
            process.wait(code=0)
    assert list(tmp_path.glob("evals/eval/*/result.json"))
