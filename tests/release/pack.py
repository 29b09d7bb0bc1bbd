"""Packs a release for these tests: python -m tests.release.pack CHECKOUT ARCHIVE.tar.xz

The archive holds what a fork of that release keeps (conf/, its own package and the two scripts),
the release's public names, and tiny run folders that the release's own code wrote.
"""

import ast
import json
import os
import platform
import random
import re
import shutil
import signal
import subprocess
import sys
import tarfile
from importlib.metadata import distributions
from pathlib import Path

import xxhash

WRITTEN_IN = Path("/tmp/trainkeel-release")  # the run folders record their own paths
KEPT = ("conf", "src/starter", "examples/kauldron", "train.py", "eval.py")

# Dropout and momentum show an inexact resume, and checkpoints fall inside logging windows.
TINY = [
    *("model.hidden=[32,4]", "model.dropout=0.2", "train.steps=20", "train.batch_size=16"),
    *("train.log_every=7", "checkpointer.every=5", "checkpointer.keep=1", "evaluator.every=5"),
    *("schedule.warmup_steps=3", "train.clip_norm=0.5", "train.microbatches=2"),
    *("data=table", "data.path=data/table.csv", "data.missing=fill"),
    # No evaluation improves by half, so the rate falls at each one after the first.
    *("hooks=[ema,plateau]", "hooks.plateau.patience=0", "hooks.plateau.threshold=0.5"),
    # This is over a quarter of the state, so later checkpoints refer to the first for it.
    "+optimizer.groups={first:{match:layers.0.*,frozen:true}}",
]
BRANCH = ["run.branch_step=7", "optimizer.lr=0.01"]
CONFIG_FILE = ["backend=kauldron", "backend.config=examples/kauldron/config.py", "train.steps=20"]
CONFIG_FILE += ["+backend.cfg.model.features=4", "evaluator.every=10", "checkpointer.every=5"]
CONFIG_FILE += ["checkpointer.keep=1", "train.log_every=7"]
KILLED = {"action": "SIGKILL", "point": "step", "at": 17}
JOBS = {
    "jax": ["backend=jax", *TINY],
    "torch": ["backend=torch", *TINY],
    "kauldron": ["backend=kauldron", *TINY],
    "jax-branch": ["backend=jax", *TINY, "run.branch_from=runs/jax-finished", *BRANCH],
    "torch-branch": ["backend=torch", *TINY, "run.branch_from=runs/torch-finished", *BRANCH],
    "kauldron-config": CONFIG_FILE,
}


def main(checkout, archive):
    shutil.copytree(checkout, WRITTEN_IN, ignore=shutil.ignore_patterns(".*", "runs"))
    try:
        write_table(WRITTEN_IN / "data" / "table.csv")
        for name, overrides in JOBS.items():
            train([*overrides, f"run.dir=runs/{name}-finished"], code=0)
            train([*overrides, f"run.dir=runs/{name}-killed"], code=-signal.SIGKILL, fault=KILLED)
        contents = {"jobs": JOBS, "names": public_names(), "arithmetic": arithmetic()}
        (WRITTEN_IN / "contents.json").write_text(json.dumps(contents))
        forget_this_machine()
        with tarfile.open(archive, "w:xz") as tar:
            for name in (*KEPT, "data", "runs", "contents.json"):
                tar.add(WRITTEN_IN / name, name)
    finally:
        shutil.rmtree(WRITTEN_IN)


def arithmetic():
    """A digest of what decides the rounding: the kind of processor, and the libraries' versions."""
    cpuinfo = Path("/proc/cpuinfo")
    about = cpuinfo.read_text() if cpuinfo.exists() else ""
    processor = sorted(set(re.findall(r"^(?:model name|flags|Features)\s*:.*", about, re.M)))
    libraries = ("jax", "jaxlib", "flax", "optax", "torch", "numpy", "kauldron")
    versions = sorted({(d.name, d.version) for d in distributions() if d.name in libraries})
    return xxhash.xxh3_64_hexdigest(repr([platform.machine(), processor, versions]).encode())


def write_table(path):
    """Has numbers with gaps, a column of categories, and classes with names."""
    rng, rows = random.Random(0), ["colour,a,b,c,d,e,f,g,h,label"]
    for row in range(90):
        numbers = [f"{rng.gauss(row % 3, 1):.2f}" for _ in range(8)]
        numbers[0] = numbers[0] if row % 11 else ""
        colour = rng.choice(["red", "green", "blue"])
        rows.append(",".join([colour, *numbers, ["ash", "elm", "oak"][row % 3]]))
    path.parent.mkdir()
    path.write_text("\n".join(rows) + "\n")


def train(args, code, fault=None):
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": "1", "OMP_NUM_THREADS": "1"}
    env |= {"NO_GCE_CHECK": "true", "TRAINKEEL_FAULT": json.dumps(fault) if fault else ""}
    env |= {"PYTHONPATH": str(WRITTEN_IN / "src"), "TRAINKEEL_CACHE": str(WRITTEN_IN / "cache")}
    done = subprocess.run([sys.executable, "train.py", *args], cwd=WRITTEN_IN, env=env, timeout=300)
    assert done.returncode == code, args


def public_names():
    """Those that are in an `__all__` and in the docs."""
    names, pages = [], [WRITTEN_IN / "README.md", *WRITTEN_IN.glob("docs/*.md")]
    words = set(re.findall(r"\w+", " ".join(page.read_text() for page in pages)))
    for path in sorted(WRITTEN_IN.glob("src/trainkeel/**/*.py")):
        module = ".".join(path.relative_to(WRITTEN_IN / "src").with_suffix("").parts)
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__":
                module = module.removesuffix(".__init__")
                names += [f"{module}.{name}" for name in ast.literal_eval(node.value)]
    return [name for name in names if name.rpartition(".")[2] in words]


def forget_this_machine():
    for path in WRITTEN_IN.glob("runs/**/logs/*.log"):
        path.write_text(re.sub(r"/\S+/site-packages", "site-packages", path.read_text()))
    for path in WRITTEN_IN.glob("runs/**/.lock"):
        path.write_text(path.read_text().replace(platform.node(), "localhost"))
    for path in WRITTEN_IN.glob("runs/**/attempts/*.json"):
        attempt = json.loads(path.read_text().replace(sys.executable, "python"))
        path.write_text(json.dumps(attempt | {"host": "localhost"}, indent=2))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
