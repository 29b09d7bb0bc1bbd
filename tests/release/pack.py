"""Packs a release for these tests: python -m tests.release.pack CHECKOUT ARCHIVE.tar.xz

The archive holds what a fork of that release keeps (conf/, its own package and the two scripts),
the release's public names, and tiny run folders that the release's own code wrote.
"""

import ast
import json
import os
import platform
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

WRITTEN_IN = Path("/tmp/trainkeel-release")  # the run folders record their own paths
KEPT = ("conf", "src/starter", "examples/kauldron", "train.py", "eval.py")

# Dropout and momentum show an inexact resume, and step 13 falls inside a logging window.
TINY = [
    *("model.hidden=[8]", "model.dropout=0.2", "train.steps=20", "train.batch_size=16"),
    *("train.log_every=7", "checkpointer.every=10", "checkpointer.keep=1", "evaluator.every=10"),
    *("schedule.warmup_steps=3", "evaluator.batch_size=128", "evaluator.save_every=1"),
]
GAN = ["experiment=gan", "model.noise=4", "task.critic_hidden=[8]", *TINY[:1], *TINY[2:]]
CONFIG_FILE = ["backend=kauldron", "backend.config=examples/kauldron/config.py", "train.steps=20"]
CONFIG_FILE += ["+backend.cfg.model.features=8", "evaluator.every=10", "evaluator.save_every=1"]
IN_A_STEP = {"action": "SIGTERM", "point": "step", "at": 13}
IN_AN_EVALUATION = {"action": "SIGTERM", "point": "evaluation", "at": 2}
JOBS = {
    "jax": (["backend=jax", *TINY], IN_A_STEP),
    "torch": (["backend=torch", *TINY], IN_A_STEP),
    "kauldron": (["backend=kauldron", *TINY], IN_AN_EVALUATION),
    "torch-gan": (GAN, IN_A_STEP),
    "kauldron-config": (CONFIG_FILE, IN_AN_EVALUATION),
}
SWEEP = ["-m", "backend=torch", *TINY, "train.steps=10,20", "hydra.sweep.dir=runs/sweep"]


def main(checkout, archive):
    shutil.copytree(checkout, WRITTEN_IN, ignore=shutil.ignore_patterns(".*", "runs"))
    try:
        for name, (overrides, fault) in JOBS.items():
            train([*overrides, f"run.dir=runs/{name}-finished"], code=0)
            train([*overrides, f"run.dir=runs/{name}-preempted"], code=75, fault=fault)
        train(SWEEP, code=75, fault=IN_A_STEP)  # the first job ends before that step
        contents = {"jobs": {name: job[0] for name, job in JOBS.items()}, "sweep": SWEEP}
        (WRITTEN_IN / "contents.json").write_text(json.dumps(contents | {"names": public_names()}))
        forget_this_machine()
        with tarfile.open(archive, "w:xz") as tar:
            for name in (*KEPT, "runs", "contents.json"):
                tar.add(WRITTEN_IN / name, name)
    finally:
        shutil.rmtree(WRITTEN_IN)


def train(args, code, fault=None):
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": "1", "OMP_NUM_THREADS": "1"}
    env |= {"NO_GCE_CHECK": "true", "TRAINKEEL_FAULT": json.dumps(fault) if fault else ""}
    done = subprocess.run([sys.executable, "train.py", *args], cwd=WRITTEN_IN, env=env, timeout=300)
    assert done.returncode == code, args


def public_names():
    names = []
    for path in sorted(WRITTEN_IN.glob("src/trainkeel/**/*.py")):
        module = ".".join(path.relative_to(WRITTEN_IN / "src").with_suffix("").parts)
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__":
                module = module.removesuffix(".__init__")
                names += [f"{module}.{name}" for name in ast.literal_eval(node.value)]
    return names


def forget_this_machine():
    for path in WRITTEN_IN.glob("runs/**/logs/*.log"):
        path.write_text(path.read_text().replace(sys.prefix, ".venv"))
    for path in WRITTEN_IN.glob("runs/**/.lock"):
        path.write_text(path.read_text().replace(platform.node(), "localhost"))
    for path in WRITTEN_IN.glob("runs/**/attempts/*.json"):
        attempt = json.loads(path.read_text().replace(sys.executable, "python"))
        path.write_text(json.dumps(attempt | {"host": "localhost"}, indent=2))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
