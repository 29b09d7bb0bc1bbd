"""What a JAX step runs on a CPU beside the bare loop's, counted and not timed."""

import sys
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

jax = pytest.importorskip("jax")

from benchmarks.peers import bare_jax  # noqa: E402
from benchmarks.workloads import WORKLOADS  # noqa: E402
from tests.updates.jax_bench import blank_batch, runtime_on, settings, task_of  # noqa: E402
from trainkeel.data.source import DataSpec  # noqa: E402

STEPS = 16  # which is backend.steps_per_call's default
PIXELS = DataSpec({"inputs": (28, 28), "label": ()}, {"inputs": "uint8", "label": "int32"}, 10)
TOKENS = DataSpec({"inputs": (64,), "targets": (64,)}, {"inputs": "int32", "targets": "int32"}, 256)


def count(take_steps, folder):
    """Returns the kernels, the compiled programs and trainkeel's Python calls of a step."""
    jax.block_until_ready(take_steps())  # which compiles
    options, calls = jax.profiler.ProfileOptions(), Counter()
    options.python_tracer_level = 0

    def note(frame, event, _):
        calls[event] += frame.f_globals.get("__name__", "").startswith("trainkeel.")

    with jax.profiler.trace(folder, profiler_options=options):
        sys.setprofile(note)
        try:
            jax.block_until_ready(take_steps())
        finally:
            sys.setprofile(None)
    profile = jax.profiler.ProfileData.from_file(str(next(folder.rglob("*.xplane.pb"))))
    lines = [line for plane in profile.planes for line in plane.lines]
    events = [dict(event.stats) for line in lines for event in line.events]
    runs = [event["run_id"] for event in events if "hlo_op" in event]
    return len(runs) / STEPS, len(set(runs)) / STEPS, calls["call"] / STEPS


# The benchmark's MLP is small enough to have its steps joined, and its transformer isn't.
@pytest.mark.parametrize(
    ("name", "task", "spec", "smaller", "joined"),
    [
        ("mlp", "classify", PIXELS, {}, STEPS),
        ("transformer", "language_model", TOKENS, {"depth": 1, "width": 64}, 1),
    ],
    ids=["mlp", "transformer"],
)
def test_a_step_runs_little_more_than_the_bare_loops(
    name, task, spec, smaller, joined, tmp_path, monkeypatch
):
    work = replace(WORKLOADS[name], model=WORKLOADS[name].model | smaller)
    monkeypatch.setitem(WORKLOADS, name, work)
    monkeypatch.setattr("trainkeel.run.user_code.sources", dict)  # other tests' would add traces
    job = f"model={name}", f"task={task}", "schedule=constant", "optimizer.weight_decay=0.01"
    job += tuple(f"model.{key}={value}" for key, value in work.model.items())
    runtime = runtime_on(*job, devices=1, steps_per_call=joined)
    state = runtime.init(task_of(runtime, settings(*job), spec))
    batch = blank_batch(spec, work.batch_size)
    names, optimizer, update = bare_jax.build(name)
    params = [np.array(state["model"][key]) for key in names]
    bare_state = params, jax.jit(optimizer.init)(params), np.float32(0)

    def ours():
        nonlocal state
        for step in range(1, STEPS + 1):
            state, _ = runtime.train_step(state, batch, step)
        state = runtime.flush(state)
        return state

    def bare():
        nonlocal bare_state
        for _ in range(STEPS):
            bare_state = update(*bare_state, *(batch[key] for key in spec.shapes))
        return bare_state

    kernels, programs, calls = count(ours, tmp_path / "ours")
    bare_kernels, bare_programs, _ = count(bare, tmp_path / "bare")
    assert (programs, bare_programs) == (1 / joined, 1)
    # The gradient's norm takes three kernels an array. The rest are the mask's and the stats'.
    assert kernels <= bare_kernels + 3 * len(names) + 6
    assert 0 < calls <= 40
