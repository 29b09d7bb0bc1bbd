"""Importing Kauldron is slow and devices are fixed at start-up, so checks share a process."""

from pathlib import Path

import pytest

from tests.harness import needs_backend, python, ranks

pytestmark = [pytest.mark.slow, pytest.mark.long, needs_backend("kauldron")]
HERE = Path(__file__).parent


def test_one_process_with_four_devices(tmp_path):
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", f"--basetemp={tmp_path}/inner"]
    env = {"JAX_NUM_CPU_DEVICES": "4", "PYTEST_ADDOPTS": ""}
    command = ["-m", "pytest", *options, HERE / "one_process.py"]
    output = python(*command, env=env, deadline=550, preload="kauldron").output
    assert " passed" in output and "skipped" not in output


OTHER_SETS = pytest.param(["keep1007", "pad1025", "memory1007"], marks=pytest.mark.exhaustive)


@pytest.mark.parametrize("eval_sets", [["drop1023"], OTHER_SETS])
def test_two_processes(eval_sets, tmp_path):
    commands = [[HERE / "two_processes.py", tmp_path, *eval_sets]] * 2
    with ranks(commands, {"JAX_NUM_CPU_DEVICES": "2"}, preload="kauldron") as nodes:
        [node.wait(deadline=550) for node in nodes]
