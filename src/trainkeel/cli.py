"""The commands. No framework is imported here, so --help and config errors are quick."""

import ast
import gc
import importlib
import os
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from trainkeel.base.errors import BAD_INPUT, FINISHED, INTERRUPTED, UsageError
from trainkeel.base.project import conf_folders
from trainkeel.base.secrecy import filter_output
from trainkeel.config.compose import CONFIG_NAMES, SweepAsked, default_conf, run_hydra, write_value
from trainkeel.launch.jobs import agent_trial, arguments, by_key, check_single, make_job

__all__ = ["evaluate", "main", "train"]

TOOLS = {"drill": "drill.command", "replay": "replay", "diff": "diff", "report": "report.command"}
TOOLS["copy"] = "copy_option"
USAGE = """usage: trainkeel COMMAND [arguments]

  train [overrides]             train, or continue run.dir
  eval run.dir=DIR [overrides]  evaluate a run's checkpoint
  predict run.dir=DIR input=PATH output=FILE
                                predict examples that have no labels
  batch [overrides]             show the first batch, and train nothing
  drill [overrides]             try a config against kills and faults
  replay DIR --step N           make a step again, and show its examples
  diff A B                      find the first step at which two runs differ
  report DIR                    a table and plots for a run or a sweep
  copy GROUP=OPTION             bring a shipped option's YAML and code into your project

Each command takes --help."""
EXAMPLES = {
    "train": """Trains a model, or continues the run in run.dir.

  {run} backend=torch model=cnn optimizer.lr=0.001   choose options and set keys
  {run} run.dir=runs/first                           start or continue this run
  {run} cluster.processes=2                          train in two processes
  {run} -m optimizer.lr=0.001,0.003 seed=0,1         sweep
  {run} -m optimizer.lr=.1,.01 sweep.prune_at=[200]  go on with the better half
  {run} -m hydra/launcher=slurm                      submit to Slurm
  {run} model=cnn --cfg job                          show every key, and stop""",
    "eval": """Evaluates a checkpoint, with the run's own config plus any overrides.

  {run} run.dir=DIR                                  the last checkpoint
  {run} run.dir=DIR checkpoint=best output=out.json  the best, saved as JSON
  {run} run.dir=DIR evaluator.batch_size=64          change any key of the run's
  {run} run.remote=s3://bucket/run                   a run in object storage
  {run} -m run.dir=DIR1,DIR2 checkpoint=last,best    sweep""",
    "batch": """Shows the first batch as the task will get it, and trains nothing.

  {run} data=text train.batch_size=4                 it takes train.py's overrides""",
    "predict": """Predicts a table, JSONL, a folder of images or arrays that have no labels.

  {run} run.dir=DIR input=new.csv output=out.csv     with the last checkpoint
  {run} run.dir=DIR input=photos output=out.jsonl checkpoint=best""",
}

HELP = """usage: {run} [-m] [group=option ...] [key=value ...]

{examples}

Groups and their options, in {conf}:
{groups}

Keys, besides those of each group's option:
{keys}

Exit codes: 0 finished, 1 failed, 2 bad config or input, 75 stopped with a checkpoint.
For Hydra's own flags: --hydra-help"""


def main() -> int:
    filter_output()
    name, *args = sys.argv[1:] or [""]
    if name not in ("train", "eval", "predict", "batch", *TOOLS):
        asked = name in ("-h", "--help")
        print(USAGE, file=sys.stdout if asked else sys.stderr)
        return FINISHED if asked else BAD_INPUT
    sys.path.append(os.getcwd())  # so that a _target_ may name a module in the current folder
    if name in TOOLS:
        return _exit_code_of(lambda: importlib.import_module(f"trainkeel.{TOOLS[name]}").main(args))
    return _run(name, args, [sys.executable, "-m", "trainkeel", name], None)


def train(args: list[str], program: list[str], conf: Path | None = None) -> int:
    """`program` is the command without its arguments, for the line that continues a run."""
    return _run("train", args, program, conf)


def evaluate(args: list[str], program: list[str], conf: Path | None = None) -> int:
    return _run("eval", args, program, conf)


def _run(kind: str, args: list[str], program: list[str], conf: Path | None) -> int:
    filter_output()
    conf = conf or default_conf()
    if args in (["-h"], ["--help"]):
        print(_help_text(kind, program, conf))
        return FINISHED
    program = [os.path.abspath(part) if part.endswith(".py") else part for part in program]
    if kind == "train" and agent_trial():
        args = [_from_agent(arg) for arg in args]
        args += [] if "logger" in by_key(args) else ["logger=wandb"]
    return _exit_code_of(lambda: _run_or_sweep(kind, args, program, conf))


def _from_agent(arg: str) -> str:
    """`wandb agent` writes --key=value, with the value as Python prints it."""
    if not (match := re.fullmatch(r"(?:--)?(\+*\w[\w./@]*)=(.*)", arg)):
        return arg
    key, value = match.groups()
    if value.startswith(("None", "[", "{")):
        with suppress(ValueError, SyntaxError):
            value = write_value(ast.literal_eval(value))
    return f"{key}={value}"


def _exit_code_of(command: Callable[[], int]) -> int:
    try:
        return command()
    except UsageError as error:
        print(f"Error: {error}", file=sys.stderr)
        gc.freeze()  # collecting Hydra's garbage on the way out would only delay the prompt
        return BAD_INPUT
    except KeyboardInterrupt:
        return INTERRUPTED


def _run_or_sweep(kind: str, args: list[str], program: list[str], conf: Path) -> int:
    exit_code = FINISHED

    def task(config: DictConfig) -> None:
        nonlocal exit_code
        check_single(hydra := HydraConfig.get())
        job = make_job(kind, config, hydra, program)
        from trainkeel.launch.launcher import start  # which loads NumPy

        exit_code = start(job)

    try:
        run_hydra(conf, CONFIG_NAMES[kind], arguments(kind, args, conf), task)
        return exit_code
    except SweepAsked as asked:
        config, loader = asked.config, asked.loader
    if kind in ("predict", "batch"):
        raise UsageError(f"{kind} doesn't sweep. Leave -m out, and run it for each input.")
    if kind == "train" and agent_trial():
        raise UsageError("A trial of wandb's agent is one run. Leave -m and hparams_search out.")
    from trainkeel.sweep.command import run_sweep

    return run_sweep(kind, args, program, conf, config, loader)


def _help_text(kind: str, program: list[str], conf: Path) -> str:
    """Shows conf/ as it is written, since its comments explain the keys."""
    script = Path(program[-1]).name
    run = f"python {script}" if script.endswith(".py") else f"trainkeel {kind}"
    folders = conf_folders(conf)
    primary = next(path for f in folders for path in f.glob(f"{CONFIG_NAMES[kind]}.yaml"))
    text = primary.read_text(encoding="utf-8")
    groups = {
        group: ", ".join(sorted({o.stem for f in folders for o in f.glob(f"{group}/*.yaml")}))
        for group in sorted(re.findall(r"^ *- (?:optional )?(\w+):", text, re.MULTILINE))
    }
    keys = re.sub(r"\A.*?^defaults:\n.*?\n(?=\w)", "", text, flags=re.DOTALL | re.MULTILINE)
    return HELP.format(
        run=run,
        examples=EXAMPLES[kind].format(run=run),
        conf=" and ".join(map(str, folders)),
        groups="\n".join(f"  {name}: {options}" for name, options in groups.items()),
        keys="\n".join(f"  {line}".rstrip() for line in keys.splitlines()),
    )
