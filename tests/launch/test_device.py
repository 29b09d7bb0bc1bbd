"""cluster.device, and what a job says of its GPU."""

import json
from importlib.util import find_spec
from types import SimpleNamespace

import pytest

from tests.harness import PLAIN, Run, backends, needs_backend, tiny
from tests.launch.fakes import NAME, ON_GPU, jax_cuda_plugin, nvidia_smi
from trainkeel.base.errors import UsageError
from trainkeel.base.faults import Fault
from trainkeel.cluster import gpus
from trainkeel.drill import run_drill
from trainkeel.launch.worker import check_device

slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive
no_real_plugin = pytest.mark.skipif(bool(find_spec("jax_plugins")), reason="JAX has a GPU build")


def config(framework, device):
    backend = SimpleNamespace(framework=framework)
    return SimpleNamespace(backend=backend, cluster=SimpleNamespace(device=device))


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setattr(gpus, "DEVICE_FILES", str(tmp_path / "nvidia[0-9]*"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.delenv("JAX_PLATFORMS")
    return lambda *args: monkeypatch.setenv("PATH", nvidia_smi(tmp_path, *args))


@pytest.mark.parametrize(
    ("framework", "cuda", "fix"),
    [
        ("jax", "13.1", "pip install -e '.[cuda]'"),
        ("jax", "12.4", "pip install -e '.[cuda12]'"),
        ("jax", "11.8", "supports only CUDA 11.8. Update it"),
        ("torch", "12.8", "a build of torch for CUDA 12.8 or earlier"),
        ("torch", None, "nvidia-smi doesn't answer"),
    ],
)
def test_a_gpu_that_the_framework_cant_use(framework, cuda, fix, machine, tmp_path, caplog):
    machine([0] if cuda else [], cuda)
    (tmp_path / "nvidia0").touch()
    check_device(config(framework, "cpu"), on_gpu=False, rank=0)
    check_device(config(framework, "gpu"), on_gpu=True, rank=0)
    assert not caplog.text
    check_device(config(framework, "auto"), on_gpu=False, rank=0)
    assert fix in caplog.text and "runs on the CPU" in caplog.text
    with pytest.raises(UsageError) as raised:
        check_device(config(framework, "gpu"), on_gpu=False, rank=1)
    assert fix in str(raised.value)


@pytest.mark.parametrize(
    ("present", "env", "cause"),
    [
        ([], {}, "jax finds no GPU"),
        ([0], {"CUDA_VISIBLE_DEVICES": ""}, "CUDA_VISIBLE_DEVICES='' hides"),
        ([0], {"JAX_PLATFORMS": "cpu"}, "JAX_PLATFORMS=cpu hides"),
    ],
)
def test_no_gpu_is_a_problem_only_if_one_was_asked_for(
    present, env, cause, machine, monkeypatch, caplog
):
    machine(present)
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    check_device(config("jax", "auto"), on_gpu=False, rank=0)
    assert not caplog.text
    with pytest.raises(UsageError, match=cause):
        check_device(config("jax", "gpu"), on_gpu=False, rank=0)


@slow
@pytest.mark.parametrize(
    "backend",
    [*backends(), pytest.param("kauldron", marks=[needs_backend("kauldron"), exhaustive])],
)
def test_asking_for_a_gpu_where_there_is_none(backend, tmp_path):
    run = Run(tmp_path / "run", *tiny(backend), "cluster.device=gpu")
    (line,) = run.train(code=2).output.splitlines()
    assert line.startswith("Error: cluster.device=gpu, but CUDA_VISIBLE_DEVICES")
    assert not run.dir.exists()


@slow
@exhaustive
@needs_backend("jax")
@no_real_plugin
def test_jax_without_its_cuda_build_warns_once_and_trains(tmp_path):
    env = {"PATH": nvidia_smi(tmp_path, [0], "12.4"), "CUDA_VISIBLE_DEVICES": "0"}
    run = Run(tmp_path / "run", *tiny("jax"), "cluster.processes=2")
    output = run.train(env=env | {"JAX_PLATFORMS": "cuda,cpu"}).output
    assert output.count(f"jax can't use this machine's {NAME}") == 1
    assert "'.[cuda12]'" in output and "on 2 x cpu in 2 processes" in output


@slow
@needs_backend("jax")
@no_real_plugin
def test_two_jax_processes_on_one_gpu_are_refused_in_one_line(tmp_path):
    env = {"PATH": nvidia_smi(tmp_path, [0]), "CUDA_VISIBLE_DEVICES": "0"}
    run = Run(tmp_path / "run", *tiny("jax"), "cluster.processes=2")
    (line,) = run.train(env=env | jax_cuda_plugin(tmp_path), code=2).output.splitlines()
    assert "2 processes need a GPU each" in line and "cluster.device=cpu" in line


def settings_seen(run, *more, env=None):
    run.train("train.steps=1", "+hooks.note._target_=tests.launch.fakes.Note", *more, env=env)
    return [json.loads(path.read_text()) for path in sorted(run.dir.glob("note*.json"))]


@slow
@exhaustive
@needs_backend("jax")
@no_real_plugin
@pytest.mark.parametrize(
    ("present", "device", "expected"), [(4, "auto", ["0,1", "2,3"]), (1, "cpu", ["all"] * 2)]
)
def test_jax_is_told_each_ranks_gpus(present, device, expected, tmp_path):
    env = {"PATH": nvidia_smi(tmp_path, range(present)), "CUDA_VISIBLE_DEVICES": "0,1,2,3"}
    run = Run(tmp_path / "run", *tiny("jax"), "cluster.processes=2", f"cluster.device={device}")
    seen = settings_seen(run, env=env | jax_cuda_plugin(tmp_path))
    assert [rank["jax_gpus"] for rank in seen] == expected


@slow
@needs_backend("jax")
def test_jax_doesnt_preallocate_and_determinism_fixes_nccls_algorithm(tmp_path):
    (seen,) = settings_seen(Run(tmp_path / "run", *tiny("jax")), "train.deterministic=true")
    assert (seen["preallocate"], seen["NCCL_ALGO"]) == (False, "Ring")


@slow
@pytest.mark.parametrize(
    ("settings", "inexact"),
    [((ON_GPU,), True), ((ON_GPU, "train.deterministic=true"), False), ((), False)],
    ids=["gpu", "deterministic", "cpu"],
)
def test_a_resume_on_a_gpu_says_that_it_is_inexact(settings, inexact, tmp_path):
    run = Run(tmp_path / "run", *PLAIN, *settings)
    first = run.train(code=75, fault=Fault("SIGTERM", "step", 12)).output
    assert f"on 1 x {NAME if settings else 'cpu'}" in first and "bit-exact" not in first
    assert run.train().output.count("won't be bit-exact") == inexact
    assert [attempt["inexact_resume"] for attempt in run.attempts] == [False, inexact]
    assert run.attempts[1]["devices"] == f"1 x {NAME if settings else 'cpu'}"


@slow
def test_a_run_that_asked_for_a_gpu_is_evaluated_without_one(tmp_path):
    run = Run(tmp_path / "run", *PLAIN, ON_GPU, "cluster.device=gpu")
    run.train()
    assert f"Running on 1 x {NAME}." in run.eval().output
    assert "Running on 1 x cpu." in run.eval(env={"NO_GPU": 1}).output


@slow
def test_the_drill_moves_to_the_cpu_for_a_second_process(tmp_path):
    overrides = [*PLAIN, ON_GPU, "cluster.device=gpu"]
    (verdict,) = run_drill(overrides, trials=["processes"], folder=tmp_path)
    assert verdict.status == "pass", verdict


@slow
@exhaustive
@pytest.mark.parametrize("backend", backends())
def test_the_drill_reads_from_the_host_for_a_second_process(backend, tmp_path):
    overrides = [*tiny(backend), "train.data_on_device=true"]
    (verdict,) = run_drill(overrides, trials=["processes"], folder=tmp_path)
    assert verdict.status == "pass", verdict
