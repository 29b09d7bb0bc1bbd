"""The text of --help, read from conf/ as it is written, since its comments explain the keys."""

import re
from pathlib import Path

from trainkeel.config.compose import CONFIG_NAMES

EXAMPLES = {
    "train": """Trains a model, or continues the run in run.dir.

  {run} backend=torch model=cnn optimizer.lr=0.001   choose options and set keys
  {run} run.dir=runs/first                           start or continue this run
  {run} cluster.processes=2                          train in two processes
  {run} -m optimizer.lr=0.001,0.003 seed=0,1         sweep
  {run} -m hydra/launcher=slurm                      submit to Slurm
  {run} model=cnn --cfg job                          show every key, and stop""",
    "eval": """Evaluates a checkpoint, with the run's own config plus any overrides.

  {run} run.dir=DIR                                  the last checkpoint
  {run} run.dir=DIR checkpoint=best output=out.json  the best, saved as JSON
  {run} run.dir=DIR evaluator.batch_size=64          change any key of the run's
  {run} run.remote=s3://bucket/run                   a run in object storage
  {run} -m run.dir=DIR1,DIR2 checkpoint=last,best    sweep""",
    "predict": """Predicts a table, JSONL, a folder of images or arrays that have no labels.

  {run} run.dir=DIR input=new.csv output=out.csv     with the last checkpoint
  {run} run.dir=DIR input=photos output=out.jsonl checkpoint=best""",
}

TEMPLATE = """usage: {run} [-m] [group=option ...] [key=value ...]

{examples}

Groups and their options, in {conf}:
{groups}

Keys, besides those of each group's option:
{keys}

Exit codes: 0 finished, 1 failed, 2 bad config or input, 75 stopped with a checkpoint.
For Hydra's own flags: --hydra-help"""


def help_text(kind: str, program: list[str], conf: Path) -> str:
    script = Path(program[-1]).name
    run = f"python {script}" if script.endswith(".py") else f"trainkeel {kind}"
    text = (conf / f"{CONFIG_NAMES[kind]}.yaml").read_text(encoding="utf-8")
    groups = {
        folder.name: ", ".join(sorted(option.stem for option in folder.glob("*.yaml")))
        for folder in sorted(conf.iterdir())
        if re.search(rf"^ *- (optional )?{re.escape(folder.name)}:", text, re.MULTILINE)
    }
    keys = re.sub(r"\A.*?^defaults:\n.*?\n(?=\w)", "", text, flags=re.DOTALL | re.MULTILINE)
    return TEMPLATE.format(
        run=run,
        examples=EXAMPLES[kind].format(run=run),
        conf=conf,
        groups="\n".join(f"  {name}: {options}" for name, options in groups.items()),
        keys="\n".join(f"  {line}".rstrip() for line in keys.splitlines()),
    )
