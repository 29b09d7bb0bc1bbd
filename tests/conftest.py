import os
import subprocess
import tempfile
from pathlib import Path

import pytest

# Only tests/gpu sees a GPU.
os.environ.setdefault("TRAINKEEL_TEST_GPUS", os.environ.get("CUDA_VISIBLE_DEVICES", "0"))

# Libraries probe the network unless told not to. Child processes inherit all of this.
os.environ.update(
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    NO_GCE_CHECK="true",
    HF_HUB_DISABLE_TELEMETRY="1",
    AWS_EC2_METADATA_DISABLED="true",
    GLOO_SOCKET_IFNAME="lo",
    JAX_PLATFORMS="cpu",
    CUDA_VISIBLE_DEVICES="",
    OMP_NUM_THREADS="1",  # tests run side by side, and spinning threads would starve each other
    TRAINKEEL_CACHE=str(Path(tempfile.gettempdir()) / f"trainkeel-tests-{os.getuid()}"),
)
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # else each of them compiles src/ anew


def pytest_configure():
    import tests.preloading  # noqa: F401 (notes the environment before a framework adds to it)


@pytest.fixture(autouse=True)
def _jobs_start_as_from_the_harness(monkeypatch):
    """For those that the product starts from this process, as `run_drill` does."""
    from tests.forkserver import forking_popen
    from tests.preloading import environment, server_for_job

    clean = environment()
    for name in os.environ.keys() - clean.keys():
        monkeypatch.delenv(name)
    monkeypatch.setattr(subprocess, "Popen", forking_popen(server_for_job))


@pytest.fixture(scope="session")
def shared_run(tmp_path_factory):
    """`shared_run(*overrides)` is a finished run, made once for all tests. Copy it to change it."""
    import fcntl

    from tests.harness import Run
    from trainkeel.base.wire import digest

    root = tmp_path_factory.getbasetemp()
    root = root.parent if os.environ.get("PYTEST_XDIST_WORKER") else root

    def get(*overrides):
        run = Run(root / f"shared-{digest(overrides)[:12]}", *overrides)
        with run.dir.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not run.dir.with_suffix(".done").exists():
                run.train()
                run.dir.with_suffix(".done").touch()
        return run

    return get
