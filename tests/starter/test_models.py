"""What every file in conf/model/ inherits, on each backend that has the model.

A model is tried with the default task and data. One that needs others says so in a comment in its
YAML file, as in `# tests: experiment=text data.seq_len=16`. One whose training loss needn't fall,
as in a GAN, names another curve: `# falls: eval/distance`.
"""

import re
import shlex

import pytest
import yaml

from tests.harness import ROOT, Run, needs, needs_backend
from trainkeel.base.faults import Fault

pytestmark = pytest.mark.slow

STOP_AT = 11
ELSEWHERE = ("unet", "mnist1d")  # slow to compile, and trained by their recipes' tests
ONE_BATCH = (
    *("train.overfit=true", "train.steps=30", "train.epochs=null", "train.batch_size=16"),
    *("train.log_every=3", "schedule.warmup_steps=2", "evaluator.batch_size=16"),
)
FRAMEWORKS = {
    path.stem: yaml.safe_load(path.read_text())["backend"]["framework"]
    for path in sorted(ROOT.glob("conf/backend/*.yaml"))
}


def frameworks_of(model):
    """Those that it is written for. A target that is nowhere to be found is tried on all."""
    known = set(FRAMEWORKS.values())
    target = model.get("_target_", "")
    if named := known & {model.get("_framework_"), *target.split(".")}:
        return named

    def is_written(framework):
        *module, _ = target.replace("${backend.framework}", framework).split(".")
        path = ROOT.joinpath("src", *module)
        return path.is_dir() or path.with_suffix(".py").is_file()

    return set(filter(is_written, known)) or known


def comment(text, name):
    return shlex.split(" ".join(re.findall(rf"(?m)^# {name}:(.*)", text)))


def cases(tested_elsewhere=()):
    for path in sorted(ROOT.glob("conf/model/**/*.yaml")):
        name = str(path.relative_to(ROOT / "conf" / "model").with_suffix(""))
        text = path.read_text()
        model = yaml.safe_load(text) or {}
        (curve,) = comment(text, "falls") or ["train/loss"]
        for backend, framework in FRAMEWORKS.items():
            if framework not in frameworks_of(model):
                continue
            marks = [needs_backend(backend), needs(*model.get("_needs_", ()))]
            # Pretrained models are slow, and Kauldron runs the code that JAX has just run.
            if "_needs_" in model or backend != framework or name.split("/")[0] in tested_elsewhere:
                marks.append(pytest.mark.exhaustive)
            overrides = (f"backend={backend}", f"model={name}", *ONE_BATCH, *comment(text, "tests"))
            yield pytest.param(overrides, curve, id=f"{name}-{backend}", marks=marks)


@pytest.mark.parametrize(("overrides", "curve"), list(cases(ELSEWHERE)))
def test_the_loss_falls_on_one_batch(overrides, curve, shared_run):
    first, *_, last = shared_run(*overrides).curve(curve).values()
    assert last < first - 0.1 * abs(first), "Do gradients reach the model's parameters?"


# The machinery's own tests resume the MLP in every way.
@pytest.mark.parametrize(("overrides", "curve"), list(cases(["mlp", *ELSEWHERE])))
def test_a_seed_repeats_and_resume_is_exact(overrides, curve, shared_run, tmp_path):
    whole, again = shared_run(*overrides), Run(tmp_path / "run", *overrides)

    again.train(fault=Fault("SIGTERM", "step", STOP_AT), code=75)
    assert again.curve(curve)
    assert again.curve(curve).items() <= whole.curve(curve).items(), (
        "The same seed gave other losses. Does the model draw from NumPy's or Python's global RNG?"
    )

    again.train()
    assert again.attempts[-1]["from_step"] >= STOP_AT - 1
    assert again.curves == whole.curves, (
        "The run differs after a resume. Does the model keep state outside its parameters and "
        "buffers?"
    )
    again.assert_equals(whole)
