"""Updates on JAX equal those of plain NNX and Optax. jax_differential.py draws the cases."""

from pathlib import Path

import pytest

from tests.harness import needs_backend, python, ranks

pytestmark = [pytest.mark.slow, needs_backend("jax")]
exhaustive = pytest.mark.exhaustive
SCRIPT = Path(__file__).with_name("jax_differential.py")


def on_devices(count):
    """Compiling is most of the cost, and these programs run only a few steps."""
    quick = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
    return {"XLA_FLAGS": f"--xla_force_host_platform_device_count={count} {quick}"}


@pytest.mark.timeout(3600)
@pytest.mark.parametrize(("first", "stop"), [(2, 5), pytest.param(0, 100, marks=exhaustive)])
def test_drawn_cases_on_simulated_devices(first, stop, tmp_path):
    output = python(SCRIPT, tmp_path, first, stop, env=on_devices(4), deadline=3500).output
    assert f"{5 * (stop - first)} cases agree" in output


@exhaustive
def test_drawn_cases_on_two_processes(tmp_path):
    with ranks([[SCRIPT, tmp_path, 100, 106]] * 2, env=on_devices(2)) as processes:
        for process in processes:
            assert "30 cases agree" in process.wait().output
