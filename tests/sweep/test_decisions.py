"""What pruning and a search decide, on jobs whose curves are formulas."""

import itertools
import json
import math
import random
from statistics import fmean

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

from tests.harness import ROOT, needs
from trainkeel.config import schema
from trainkeel.sweep.gpus import Gpus
from trainkeel.sweep.job import Record, Sweep
from trainkeel.sweep.pruning import Pruner
from trainkeel.sweep.runner import Planned
from trainkeel.sweep.search import Search

LAST = 100


class Killed(Exception):
    pass


class Formulas:
    """Stands for the runner. `score(values, step)` may give None, or raise to fail the job."""

    def __init__(self, folder, varied, score, mode="min", launches=math.inf):
        self.sweep = Sweep("train", [], folder, frozenset(varied), Gpus([], None))
        self.score, self.mode, self.launches = score, mode, launches

    def is_group(self, key):
        return key == "model"

    def plan(self, overrides):
        names = ["_".join(sorted(each)) for each in overrides]
        return [
            Planned(each, ".", Record(0, name, each, str(self.sweep.folder / name)))
            for name, each in zip(names, overrides, strict=True)
        ]

    def advance(self, jobs, step):
        for job in (job for job in jobs if job.record.status != "failed"):
            if (left := self.launches - 1) < 0:
                raise Killed
            self.launches, record, result = left, job.record, job.result
            try:
                value = self.score(dict(o.split("=") for o in job.overrides), step or LAST)
            except ArithmeticError:
                record.status, record.exit_code = "failed", 1
                continue
            best = None if value is None else {"mode": self.mode, "step": step, "value": value}
            record.status, record.exit_code = "paused" if step else "finished", 0
            record.value = value
            if result.get("step", 0) < (step or LAST):
                result |= {"format": 1, "step": step or LAST, "metrics_step": step, "best": best}
                result["status"] = "preempted" if step else "finished"
                result["pauses"] = result.get("pauses", {}) | {str(step): best}
                (self.sweep.folder / record.name).mkdir(parents=True, exist_ok=True)
                (self.sweep.folder / record.name / "result.json").write_text(json.dumps(result))


@pytest.fixture(autouse=True)
def quick_writes(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)


def prune(folder, axes, score, mode="min", launches=math.inf, **keys):
    """Returns the last step of each job that has a run."""
    runner = Formulas(folder, axes, score, mode, launches)
    grid = itertools.product(*([f"{k}={v}" for v in values] for k, values in axes.items()))
    jobs = runner.plan([list(each) for each in grid])
    assert Pruner(runner, schema.Sweep(**{"prune_at": [10]} | keys)).run(jobs)
    ended = {job.record.name: job.result for job in jobs if job.result}
    assert {result["status"] for result in ended.values()} <= {"finished", "pruned"}
    return {name: result["step"] for name, result in ended.items()}


def finished(steps):
    return sorted(name for name, step in steps.items() if step == LAST)


def noise(values, step):
    return random.Random(str([sorted(values.items()), step])).random()


@pytest.mark.parametrize("mode", ["min", "max"])
def test_settings_go_on_by_their_mean_within_each_method_wherever_a_kill_falls(tmp_path, mode):
    axes = {"model": "ab", "lr": range(9), "seed": "01", "data.fold": "0"}
    expected = {}
    for model in "ab":
        left = [str(lr) for lr in range(9)]
        for step in (10, 30, LAST):
            jobs = {
                lr: [{"model": model, "lr": lr, "seed": seed, "data.fold": "0"} for seed in "01"]
                for lr in left
            }
            for values in itertools.chain(*jobs.values()):
                expected["_".join(sorted(map("=".join, values.items())))] = step
            means = {lr: fmean(noise(values, step) for values in jobs[lr]) for lr in left}
            left = sorted(left, key=means.get, reverse=mode == "max")[: len(left) // 3]
    keys = {"prune_at": [30, 10], "keep": 0.33}
    for launches in (5, 36, 40, 48, 50):
        with pytest.raises(Killed):
            prune(tmp_path, axes, noise, mode, launches, **keys)
    assert prune(tmp_path, axes, noise, mode, **keys) == expected


def by_rate(values, step):
    return float(values["lr"]) + 100 * (values.get("model") == "weak")


def test_methods_can_be_named_or_turned_off(tmp_path):
    axes = {"model": ["weak", "strong"], "lr": [1, 2]}
    for name, methods, kept in [
        ("groups", None, ["lr=1_model=strong", "lr=1_model=weak"]),
        ("none", [], ["lr=1_model=strong", "lr=2_model=strong"]),
    ]:
        assert finished(prune(tmp_path / name, axes, by_rate, methods=methods)) == kept
    prune(tmp_path, axes, by_rate, methods="lr")
    assert json.loads((tmp_path / "sweep.json").read_text())["methods"] == ["lr"]


def test_named_methods_hold_for_later_commands_and_the_default_isn_t_stored(tmp_path):
    axes = {"model": ["weak", "strong"], "lr": [1, 2]}
    for methods, stored in [(None, None), (["lr"], ["lr"]), (None, ["lr"]), ([], []), (None, [])]:
        prune(tmp_path, axes, by_rate, methods=methods)
        assert json.loads((tmp_path / "sweep.json").read_text())["methods"] == stored


def test_keys_that_follow_the_seed_lose_no_seed_and_are_stored_for_the_report(tmp_path):
    runner = Formulas(tmp_path, ["lr", "seed", "model"], by_rate)
    pairs = [["seed=0", "model=weak"], ["seed=5", "model=strong"]]
    jobs = runner.plan([[f"lr={lr}", *pair] for lr in (1, 2) for pair in pairs])
    for number, job in enumerate(jobs):
        job.config = {"vars": {"name": number, "rate": job.overrides[0]}}
    assert Pruner(runner, schema.Sweep(prune_at=[10], zip=["seed", "model"])).run(jobs)
    assert [job.record.status for job in jobs] == ["finished", "finished", "pruned", "pruned"]
    stored = json.loads((tmp_path / "sweep.json").read_text())
    assert stored["with_seed"] == ["model", "seed", "vars.name"]


def test_a_failed_seed_or_a_nan_puts_its_setting_last(tmp_path):
    def score(values, step):
        if (values["lr"], values["seed"]) == ("1", "1"):
            raise OverflowError
        return None if values["lr"] == "2" else by_rate(values, step)

    steps = prune(tmp_path, {"lr": [1, 2, 3, 4], "seed": "01"}, score)
    assert {name[:4] for name in finished(steps)} == {"lr=3", "lr=4"}
    assert steps["lr=1_seed=0"] == 10


def test_a_tie_goes_to_the_first_and_stays_so_in_another_order(tmp_path):
    for order in ([2, 1, 3], [3, 1, 2]):
        assert finished(prune(tmp_path, {"lr": order}, lambda *_: 1.0, keep=0.3)) == ["lr=2"]


def test_more_values_or_another_share_let_more_go_on_and_take_nothing_back(tmp_path):
    def kept(rates, keep):
        return [
            int(name[3:]) for name in finished(prune(tmp_path, {"lr": rates}, by_rate, keep=keep))
        ]

    with pytest.raises(Killed):  # once it has decided, and before anything has gone on
        prune(tmp_path, {"lr": [3, 4, 5, 6]}, by_rate, launches=4)
    assert kept([3, 4, 5, 6], 0.25) == [3, 4]
    assert kept([1, 3, 4, 5, 6, 7], 0.34) == [1, 3, 4]
    assert kept([1, 3, 4, 5, 6, 7], 0.67) == [1, 3, 4, 5]


def bowl(values, step):
    penalty = int(values["depth"]) / 10 + (values["act"] == "tanh")
    return (math.log10(float(values["lr"])) + 2) ** 2 + penalty + 1 / step


def search(folder, keys=None, launches=math.inf, **settings):
    runner = Formulas(folder, ["lr", "depth", "act"], bowl, launches=launches)
    node = OmegaConf.load(ROOT / "conf/hydra/sweeper/optuna.yaml")
    del node["defaults"]
    node.sampler = OmegaConf.load(ROOT / "conf/hydra/sweeper/sampler/tpe.yaml")
    node = OmegaConf.merge(node, {"sampler": {"seed": 0, "n_startup_trials": 4}}, settings)
    runner.config = OmegaConf.create({"hydra": {"sweeper": node}})
    space = ["lr=tag(log,interval(1e-4,1))", "depth=range(1,4)", "act=relu,tanh", "seed=1"]
    keys = schema.Sweep(**keys or {})
    folder.mkdir(exist_ok=True)
    assert Search(Pruner(runner, keys), OverridesParser.create().parse_overrides(space), keys).run()


def outcomes(study):
    return [(t.params, t.state, t.value, t.intermediate_values) for t in study.trials]


@needs("optuna")
@pytest.mark.parametrize("prunes", [False, True])
def test_a_killed_search_has_the_trials_that_optuna_makes_by_itself(tmp_path, prunes):
    import optuna

    seen = []

    def objective(trial):
        values = {"lr": trial.suggest_float("lr", 1e-4, 1, log=True)}
        values["depth"] = trial.suggest_int("depth", 1, 4)
        values["act"] = trial.suggest_categorical("act", ["relu", "tanh"])
        if prunes:
            seen.append(early := bowl(values, 10))
            trial.report(early, 10)
            if sorted(seen).index(early) >= len(seen) / 2:
                raise optuna.TrialPruned
        return bowl(values, LAST)

    expected = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0, n_startup_trials=4))
    expected.optimize(objective, n_trials=12)
    assert any(trial.state.name == "PRUNED" for trial in expected.trials) == prunes

    keys = {"prune_at": [10]} if prunes else {}
    stored = {"storage": f"sqlite:///{tmp_path}/all.db", "study_name": "bowl"} if prunes else {}
    with pytest.raises(Killed):
        search(tmp_path, keys, launches=7, n_trials=9, **stored)
    search(tmp_path, keys, n_trials=12, **stored)
    journal = optuna.storages.journal.JournalFileBackend(f"{tmp_path}/optuna.journal")
    storage = stored.get("storage") or optuna.storages.JournalStorage(journal)
    assert outcomes(optuna.load_study(study_name=None, storage=storage)) == outcomes(expected)
    found = OmegaConf.load(tmp_path / "optimization_results.yaml")
    assert (found.best_params, found.best_value) == (expected.best_params, expected.best_value)


@needs("optuna")
def test_a_search_with_no_seed_keeps_its_stored_trials(tmp_path):
    for n_trials in (3, 5):
        search(tmp_path, n_trials=n_trials, n_jobs=2, sampler={"seed": None})
        assert len(list(tmp_path.glob("*/result.json"))) == n_trials
