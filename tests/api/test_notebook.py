"""examples/notebook.ipynb in a real kernel, and then a cell that fails and one that is stopped."""

import json
import os
import re

import pytest

from tests.harness import DEADLINE, ROOT, Run, needs, needs_backend, tiny
from tests.preloading import environment

pytestmark = [pytest.mark.slow, needs("ipykernel", "matplotlib"), needs_backend("jax")]

HOOK = """
import time

class Wait:
    changes_training = False

    def after_step(self, run):
        if run.step == 15:
            print("waiting", flush=True)
            while not interrupted():
                time.sleep(0.01)

def interrupted():
    return "Saving, then stopping" in open("stopped/logs/rank0.log").read()
"""


@pytest.fixture
def cell(tmp_path):
    """Runs code, and returns the reply and all output. It interrupts once "waiting" is printed."""
    from jupyter_client import KernelManager

    kernel = KernelManager(ip="127.0.0.1", connection_file=str(tmp_path / "kernel.json"))
    own = {"PYTHONPATH": os.pathsep.join([f"{ROOT}/src", str(ROOT)]), "IPYTHONDIR": str(tmp_path)}
    kernel.start_kernel(cwd=str(tmp_path), env=environment() | own)
    client = kernel.client()

    def run(code, error=None):
        shown = []

        def note(message):
            content = message["content"]
            shown.append(content.get("text") or json.dumps(content.get("data", "")))
            if "waiting" in content.get("text", ""):
                kernel.interrupt_kernel()

        options = {"output_hook": note, "timeout": DEADLINE, "stop_on_error": False}
        reply = client.execute_interactive(code, **options)["content"]
        assert reply.get("ename") == error, "\n".join([*shown, *reply.get("traceback", [])])
        return "".join(shown)

    try:
        client.start_channels()
        client.wait_for_ready(DEADLINE)
        yield run
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)


def test_the_notebook(cell, tmp_path, shared_run):
    cells = json.loads((ROOT / "examples/notebook.ipynb").read_text())["cells"]
    codes = ["".join(each["source"]) for each in cells if each["cell_type"] == "code"]
    _, trained, plotted, _ = map(cell, codes)
    assert re.search(r"\r100%.*300/300", trained) and "image/png" in plotted
    cell("assert (predicted == digits.target[:10]).mean() >= 0.9")
    cell("from flax import nnx\nassert isinstance(model, nnx.Module)")

    cell("class MyTask(LossTask):\n    def loss(self, model, batch):\n        return 1 / 0")
    failing = '"backend=jax", "backend.x64=true", "task._target_=__main__.MyTask"'
    cell(f"trainkeel.train({failing})", error="RunError")
    cell("import sys\nassert isinstance(sys.last_value.__cause__, ZeroDivisionError)")

    cell(HOOK)
    call = f"trainkeel.train(*{tiny('jax')}, 'run.dir=stopped', '+hooks.w._target_=__main__.Wait')"
    cell(call, error="KeyboardInterrupt")
    run = Run(tmp_path / "stopped")
    assert (run.result["status"], run.result["step"]) == ("preempted", 15)
    assert "Resuming from step 15" in cell(call)
    run.assert_equals(shared_run(*tiny("jax")))

    load = "model = trainkeel.load('stopped').model()"
    assert "The code has changed" not in cell(load)
    cell(HOOK.replace("15", "16"))
    assert "__main__/Wait" in cell(load)
