"""Run folders with known contents, and reading a report back."""

import csv
import json
import random
from html.parser import HTMLParser

import yaml


def write(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))


def attempt(first=0, last=10, status="finished", started=0.0, command="train.py", **more):
    record = {"status": status, "started": started, "command": command, "choices": {}}
    return record | {"from_step": first, "step": last, "seconds": {"step": 1.0}} | more


def make_run(folder, best=0.5, config=None, attempts=None, rows=None, mode="min", **result):
    best = {"metric": "eval/loss", "mode": mode, "step": 10, "value": best}
    known = {"format": 1, "status": "finished", "step": 10, "metrics": {"eval/loss": 1.0}}
    write(folder / "result.json", known | {"best": best} | result)
    whole = {"seed": 0, "run": {"dir": str(folder)}} | (config or {})
    (folder / "config.yaml").write_text(yaml.safe_dump(whole))
    for number, record in enumerate(attempts or [attempt()], 1):
        write(folder / "attempts" / f"{number}.json", record)
    rows = [{"step": 10, "eval/loss": 1.0}] if rows is None else rows
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def noisy_rows(seed, count):
    """With the keys and the precision of a real run's, and an evaluation every hundredth."""
    rng, rate = random.Random(seed), 1 + seed % 20
    perf = ("step_time", "data_wait", "steps_per_second")
    for step in range(1, count + 1):
        loss = (2 / (1 + step * rate / 2000) + 0.02) * rng.uniform(0.5, 1.5)
        if step % 100 == 0:
            scores = {f"eval/{name}": rng.random() for name in ("accuracy", "macro_f1")}
            yield {"step": step, "eval/loss": loss, **scores, "eval/examples": 360}
        else:
            row = {"step": step, "train/loss": loss, "train/lr": rate / (step + 1000)}
            row |= {"train/accuracy": rng.random(), "perf/peak_memory": 400_000_000 + step}
            yield row | {f"perf/{name}": rng.random() for name in perf}


def csv_rows(folder):
    with (folder / "report.csv").open(newline="", encoding="utf-8") as file:
        return {row["run"]: row for row in csv.DictReader(file)}


class Page(HTMLParser):
    def __init__(self, folder):
        super().__init__()
        self.tags, self.tables, self.text = [], [], ""
        self._in_cell = False
        self.feed((folder / "report.html").read_text(encoding="utf-8"))

    def images(self):
        return {found["alt"]: found["src"] for name, found in self.tags if name == "img"}

    def handle_starttag(self, name, attributes):
        self.tags.append((name, dict(attributes)))
        if name == "table":
            self.tables.append([])
        elif name == "tr":
            self.tables[-1].append([])
        elif name in ("td", "th"):
            self.tables[-1][-1].append("")
            self._in_cell = True

    def handle_endtag(self, name):
        self._in_cell &= name not in ("td", "th")

    def handle_data(self, text):
        self.text += text
        if self._in_cell:
            self.tables[-1][-1][-1] += text
